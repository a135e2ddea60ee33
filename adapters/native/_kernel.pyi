from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

_T = TypeVar("_T")

DTYPES: dict[str, int]
"""The code of each dtype that the kernel reads, by NumPy name."""

def summarize(
    address: int, numel: int, dtype: int, checksum: bool, threads: int, /, histogram: bool = False
) -> bytes:
    """A packed `Summary` or histogram of the dense buffer at `address`, which the caller keeps
    alive."""

def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, best first."""

def use_instruction_set(name: str, /) -> bool:
    """Overrides the choice of the best, for tests and benchmarks. False if it cannot run here."""

def increment(counts: dict[Any, int], key: object, amount: int, /) -> int:
    """Adds to a count atomically, and returns the count before."""

class Block(Generic[_T]):
    """A generator that yields once, as a context manager. Leaving it again does nothing."""

    def __new__(cls, generator: Iterator[_T], /) -> Block[_T]: ...
    def __enter__(self) -> _T: ...
    def __exit__(self, kind: object, error: object, trace: object, /) -> bool | None: ...

class Budget:
    """A number of bytes that threads and signal handlers can share without a lock."""

    limit: int
    used: int
    def take(self, size: int, /) -> bool: ...
    def give_back(self, size: int, /) -> None: ...

class Tally:
    """What has happened to one probe or rule."""

    fired: int
    dropped: int
    bytes: int
    seen: bool
    """Whether one of its sites has run in the current step."""
    skip_reason: str
    """Why it last gave less than was asked for."""
    last_slot: int

class Limits:
    """A reading outside these raises its buffer's alarm. See `Condition.bounds`."""

    def __init__(self, fields: list[tuple[int, bool]], bounds: NDArray[np.float64], /) -> None: ...
    def set_bounds(self, bounds: NDArray[np.float64], /) -> None: ...

class Gate:
    """The flags that tell native code what to do with a tensor, and whose tallies to count in."""

    probes: tuple[Tally, ...]
    def __init__(
        self, bits: int, probes: tuple[Tally, ...], limits: tuple[Limits, ...], /
    ) -> None: ...
    def alarms_at(self, slot: int, summary: bytes, /) -> bool: ...

class Recording:
    """What all of a process's buffers share."""

    room: Budget
    """For rows that the agent has not acknowledged. Each reading takes `row_bytes`."""
    queued: int
    refused: int
    """How many readings have found room so far, and how many have not."""
    unsent: deque[Any]
    unjudged: deque[Any]
    """The buffers that hold readings for the store, and those that hold some for the rules."""
    def __init__(
        self, row_bytes: int, queue_full: str, unsent: deque[Any], unjudged: deque[Any], /
    ) -> None: ...
    def take_seq(self, count: int, /) -> int:
        """The first of `count` new sequence numbers."""

class HostReader:
    """Finds a tensor's memory: by DLPack's C interface if its type has one, else by `locate`.

    `locate(tensor, in_order)` gives the address, dtype code and shape of a dense host tensor, or
    None. `threads()` says how many threads may share a large one.
    """

    reads: int
    """How often the kernel has run."""
    def __init__(
        self,
        tensor_type: type,
        locate: Callable[[Any, bool], tuple[int, int, Sequence[int]] | None],
        threads: Callable[[], int],
        /,
    ) -> None: ...
    def nonfinite(self, tensors: Sequence[Any], /) -> list[int]:
        """The positions of the dense host tensors that hold a NaN or inf. None is passed over."""

class Buffer:
    """Readings travel as the bytes of an array of `protos.readings.READING`."""

    layouts: list[Any]
    gates: list[Gate]
    """What the readings' `layout` and `gate` index."""
    ended: bool
    alarmed: bool
    is_full: bool
    def __init__(self, recording: Recording, /) -> None: ...
    def measure(
        self, reader: HostReader, tensor: Any, gate: Gate, slot: int, call: int, unchanged: bool, /
    ) -> Literal[True] | bytes | None:
        """True if the request is carried out. Otherwise nothing has been counted or recorded, and
        the result is the packed `Summary` if it is known.

        `unchanged` promises that nothing can have written to any tensor since this thread's
        previous call. If that was for the same tensor, it is not read again.
        """

    def count(self, gate: Gate, slot: int, /) -> None:
        """Counts one tensor in the tallies of the gate's probes."""

    def add(
        self, gate: Gate, slot: int, layout: int, call: int, seq: int, time: int, summary: bytes, /
    ) -> None:
        """Adds a reading for which `count` has been called."""

    def extend(self, rows: NDArray[np.uint8], gates: Sequence[Gate | None], /) -> None:
        """Counts and adds readings whose `gate` indexes `gates`. None leaves a reading out."""

    def enqueue(self, rows: NDArray[np.uint8], /) -> int:
        """Queues readings that were kept only for the rules. Returns how many found no room."""

    def add_layout(self, layout: tuple[Any, ...], /) -> int: ...
    def take_unsent(self) -> bytes: ...
    def take_unjudged(self) -> bytes: ...
