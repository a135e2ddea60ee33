"""The bounded queue between the training threads and the link. Nothing here waits for the agent."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.core.budget import Lease
from debug_agent.adapters.core.identity import Identity
from debug_agent.adapters.core.rows import Row, encode_subject, encode_tables, utf8
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.tables import CHUNK_BYTES, MAX_MESSAGE_BYTES, ROW_BYTES

BATCH_BYTES = 1 << 20
MAX_ROW_BYTES = MAX_MESSAGE_BYTES // 2

Tensor = tuple[NDArray[Any], Lease]


@dataclass(frozen=True)
class Parcel:
    """A numbered batch, kept until the agent has made it durable."""

    sequence: int
    message: wire.Up
    records: int
    size: int
    tensor: tuple[wire.Subject, NDArray[Any], Lease] | None

    def messages(self) -> Iterator[wire.Up]:
        if self.tensor is not None:
            subject, array, _ = self.tensor
            data = array.reshape(-1).view(np.uint8)
            for offset in range(0, max(data.size, 1), CHUNK_BYTES):
                piece = data[offset : offset + CHUNK_BYTES].tobytes()
                first = None if offset else subject
                yield wire.Up(chunk=wire.Chunk(offset=offset, data=piece, subject=first))
        yield self.message


class Outbox:
    def __init__(
        self, identity: Callable[[], Identity], loss_row: Callable[[str, int], Row]
    ) -> None:
        self.limit = 0
        self.used = 0
        self.records = 0
        """Every record so far: each is acknowledged, still here, or counted in `dropped`."""
        self.dropped = 0
        self.acknowledged = 0
        self.urgent = threading.Event()
        """Set when the link should not wait for its next round."""
        self._identity = identity
        self._loss_row = loss_row
        self._lock = threading.RLock()
        self._sealing = threading.RLock()
        self._rows: deque[Row] = deque()
        self._unusual: dict[int, tuple[int, Tensor | None]] = {}
        """By a row's id: its size and tensor, unless they are `ROW_BYTES` and None."""
        self._parcels: dict[int, Parcel] = {}
        self._sequence = 0
        self._losses: Counter[str] = Counter()

    def put(
        self, row: Row, size: int = ROW_BYTES, tensor: Tensor | None = None, *, record: bool = True
    ) -> bool:
        """False if there was no room. If the row is a record for the store, that is counted."""
        with self._lock:
            if self.used + size > self.limit or size > MAX_ROW_BYTES:
                if record:
                    self.lose(row[0])
                return False
            self.records += record
            self.used += size
            if size != ROW_BYTES or tensor is not None:
                self._unusual[id(row)] = size, tensor
            self._rows.append(row)
        if tensor is not None or len(self._rows) == 4096:
            self.urgent.set()
        return True

    def lose(self, table: str) -> None:
        with self._lock:
            self.records += 1
            self.dropped += 1
            self._losses[table] += 1

    def unstored(self) -> int:
        return len(self._rows) + sum(parcel.records for parcel in list(self._parcels.values()))

    def seal(self, *, held_too: bool = False) -> int:
        """Turns waiting rows into parcels. Returns the last sequence number given out."""
        with self._sealing:
            with self._lock:
                losses, self._losses = self._losses, Counter()
                for row in itertools.starmap(self._loss_row, losses.items()):
                    self._unusual[id(row)] = 0, None
                    self._rows.append(row)
            now = float("inf") if held_too else time.monotonic()
            rows: list[Row] = []
            size = 0
            for _ in range(len(self._rows)):
                if self._rows[0][1].held_until > now:
                    break
                row = self._rows.popleft()
                row_size, tensor = self._unusual.pop(id(row), (ROW_BYTES, None))
                if tensor is not None:
                    self._add_parcel([row], row_size, tensor)
                    continue
                rows.append(row)
                size += row_size
                if size >= BATCH_BYTES:
                    self._add_parcel(rows, size)
                    rows, size = [], 0
            if rows:
                self._add_parcel(rows, size)
            return self._sequence

    def _add_parcel(self, rows: list[Row], size: int, tensor: Tensor | None = None) -> None:
        identity, sequence = self._identity(), self._sequence + 1
        batch = wire.Batch(
            sequence=sequence,
            identity=wire.Identity(run=utf8(identity.run), rank=identity.rank),
            tables=encode_tables(rows),
        )
        value = None if tensor is None else (encode_subject(rows[0][4]), *tensor)
        self._parcels[sequence] = Parcel(sequence, wire.Up(batch=batch), len(rows), size, value)
        self._sequence = sequence

    def after(self, sequence: int) -> Parcel | None:
        return self._parcels.get(max(sequence, self.acknowledged) + 1)

    def acknowledge(self, sequence: int) -> None:
        while self.acknowledged < min(sequence, self._sequence):
            parcel = self._parcels.pop(self.acknowledged + 1)
            with self._lock:
                self.used -= parcel.size
            self.acknowledged += 1
