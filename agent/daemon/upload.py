"""Receives one dump. Its chunks go straight to a file, so it is never held in memory."""

import os
import zlib
from pathlib import Path

from debug_agent.agent.daemon.decode import BadMessage
from debug_agent.agent.store import checksums, tensors
from debug_agent.agent.store.staging import Staging
from debug_agent.protos import wire_pb2 as wire

MAX_DIMENSIONS = 63


class Upload:
    def __init__(self, subject: wire.Subject, staging: Staging, max_bytes: int) -> None:
        if len(subject.shape) > MAX_DIMENSIONS or min(subject.shape, default=0) < 0:
            raise BadMessage("a dump's shape is not that of an array")
        try:
            self.size = tensors.size_of(subject.dtype, subject.shape)
        except TypeError as error:
            raise BadMessage(str(error)) from None
        self.subject = subject
        self.path: Path | None = None
        self.failure = ""
        """Why the dump cannot be kept. If set, the remaining chunks are read and discarded."""
        self._staging = staging
        self._received = 0
        self._header = tensors.header(subject.dtype, subject.shape, checksum=True)
        self._crc = zlib.crc32(self._header)
        self._sealed = False
        if self.size > max_bytes:
            self.failure = f"its {self.size} bytes are more than [store] max_bytes"

    def write(self, chunk: wire.Chunk) -> None:
        """Appends a chunk to the file. It blocks, so call it off the event loop."""
        data = chunk.data
        if chunk.offset != self._received or self._received + len(data) > self.size:
            raise BadMessage("a dump's chunks do not fit its shape")
        self._received += len(data)
        if self.failure:
            return
        try:
            if self.path is None:
                self.path = self._staging.new_path()
                self.path.write_bytes(self._header)
            with self.path.open("r+b") as file:  # "ab" would recreate a deleted file with no header
                file.seek(0, os.SEEK_END)
                file.write(data)
            self._crc = zlib.crc32(data, self._crc)
            if self._received == self.size and not self._sealed:
                checksums.fill_in(self.path, self._crc, slice(len(self._header)))
                self._sealed = True
        except OSError as error:
            self.failure = f"it could not be written: {error.strerror}"
            self.discard()

    def check_belongs_to(self, batch: wire.Batch) -> None:
        rows = [(table.name, table.rows) for table in batch.tables]
        if self._received != self.size or rows != [("dumps", 1)]:
            raise BadMessage("a dump must be whole, and be followed by a batch with its one row")

    def discard(self) -> None:
        if self.path is not None:
            self.path.unlink(missing_ok=True)
            self.path = None
