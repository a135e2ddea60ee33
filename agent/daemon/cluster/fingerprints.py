"""The checksums that ranks send for `rank_drift`, and how they travel between nodes."""

import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.daemon.peers import Origin
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.summary import LAYOUT

MAX_PAGE_BYTES = 256 << 20

Key = tuple[str, str, str, str]
"""Site, tensor, path and place in the whole array: the same on the ranks that replicate it."""


class Stamp(NamedTuple):
    rule: str
    step: int
    seq: int
    config: str
    time: float
    origin: Origin


class Sheet(NamedTuple):
    """What one rank has sent for one rule and step, in one batch."""

    stamp: Stamp
    keys: tuple[Key, ...]
    summaries: bytes

    @property
    def size(self) -> int:
        return len(self.summaries) + 8 * len(self.keys) + 512


class _Page(BaseModel):
    """Ranks that agree share their entries, so a page does not grow with their number."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    keys: list[tuple[Key, ...]]
    summaries: list[bytes]
    sheets: list[tuple[Stamp, int, int]]


def sheets_of(rows: Rows, origin: Origin) -> Iterator[Sheet]:
    indices, _, subjects = rows.columns["subject"]
    rules, _, names = rows.columns["rule"]
    known = [_key(subject) for subject in subjects]
    owners = list(zip(rows.columns["step"].values.tolist(), rules.tolist(), strict=True))
    ordered = sorted(range(rows.count), key=owners.__getitem__)
    for (step, rule), group in groupby(ordered, owners.__getitem__):
        members = list(group)
        seq, config, time = (rows.value(column, members[0]) for column in ("seq", "config", "time"))
        yield Sheet(
            Stamp(names[rule], step, seq or 0, config or "", (time or 0) / 1e9, origin),
            tuple(known[index] for index in indices[members].tolist()),
            rows.columns["summary"].values[members].tobytes(),
        )


def encode_page(sheets: Sequence[Sheet]) -> bytes:
    keys: dict[tuple[Key, ...], int] = {}
    summaries: dict[bytes, int] = {}
    entries = [
        (
            s.stamp,
            keys.setdefault(s.keys, len(keys)),
            summaries.setdefault(s.summaries, len(summaries)),
        )
        for s in sheets
    ]
    page = _Page.model_construct(keys=list(keys), summaries=list(summaries), sheets=entries)
    return zlib.compress(page.model_dump_json().encode(), 1)


def decode_page(data: bytes) -> list[Sheet]:
    """Nothing, for a damaged one."""
    try:
        page = _Page.model_validate_json(zlib.decompressobj().decompress(data, MAX_PAGE_BYTES))
        sheets = [Sheet(stamp, page.keys[k], page.summaries[s]) for stamp, k, s in page.sheets]
    except (zlib.error, ValidationError, IndexError):
        return []
    return [sheet for sheet in sheets if len(sheet.summaries) == len(sheet.keys) * LAYOUT.size]


@lru_cache(maxsize=1 << 15)
def _key(encoded: bytes) -> Key:
    subject = wire.Subject.FromString(encoded)
    whole = subject.shard.global_shape[:] if subject.HasField("shard") else subject.shape[:]
    offset = subject.shard.offset[:] if any(subject.shard.offset) else []
    return subject.site, subject.tensor, subject.path, f"{subject.shape[:]} at {offset} of {whole}"
