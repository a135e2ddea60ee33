"""The checksum that each table and dump carries in its own metadata, over all of its bytes.

safetensors has none. Parquet's cover only the pages, and not the footer, whose minimum and maximum
decide which rows a query reads. So a file is written with `BLANK` in its metadata, and the digits
are then filled in with the CRC-32 of the file as it was. Other readers see one more metadata key.
"""

import os
import re
import zlib
from pathlib import Path

KEY = "debug_agent.checksum"
BLANK = "crc32:00000000"

_BLANK = BLANK.encode()
_BLOCK_BYTES = 1 << 20


def of_file(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


def fill_in(path: Path, crc: int, metadata: slice) -> None:
    """Overwrites the last `BLANK` within the file's byte range `metadata` with `crc`."""
    with path.open("r+b") as file:
        start, stop, _ = metadata.indices(file.seek(0, os.SEEK_END))
        file.seek(start)
        file.seek(start + file.read(stop - start).rindex(_BLANK))
        file.write(f"crc32:{crc:08x}".encode())


def check(data: bytes, stated: object, metadata: slice) -> bool:
    """False for a file that states no checksum. Raises ValueError for a damaged one."""
    if stated is None:
        return False
    if not (isinstance(stated, str) and re.fullmatch("crc32:[0-9a-f]{8}", stated)):
        raise ValueError("its checksum cannot be read")
    start, stop, _ = metadata.indices(len(data))
    at, view, crc = data.rindex(stated.encode(), start, stop), memoryview(data), 0
    for piece in (view[:at], _BLANK, view[at + len(_BLANK) :]):
        crc = zlib.crc32(piece, crc)
    if stated != f"crc32:{crc:08x}":
        raise ValueError("its bytes do not match its checksum")
    return True
