"""Readings as columns: how a step's buffer looks to the rules and to the encoder."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from debug_agent.protos.histogram import Histogram
from debug_agent.protos.summary import MEASURED, NUMPY_FIELDS

READING = np.dtype(
    [
        ("slot", "<i4"),
        ("layout", "<i4"),  # an index into the buffer's list of (dtype, shape, shard)
        ("gate", "<i4"),  # an index into the buffer's list of gates, which know who asked
        ("stored", "<i4"),  # whether a probe has already sent it to the store
        ("call", "<i8"),
        ("seq", "<i8"),
        ("time", "<i8"),
        ("summary", NUMPY_FIELDS),
    ]
)
"""adapters/native/reading.h has the same layout."""


class Slot(NamedTuple):
    """What a reading's `slot` stands for: all that is the same from call to call."""

    site: str
    tensor: str
    path: str
    phase: str
    site_type: str

    def __str__(self) -> str:
        return f"the {self.tensor}{f'[{self.path}]' if self.path else ''} of {self.site}"


@dataclass(frozen=True)
class Columns:
    """The readings that one rule has asked for in one step."""

    rows: NDArray[Any]
    slots: Mapping[int, Slot]
    notes: Mapping[str, float]
    step: int = 0
    histograms: Mapping[int, Histogram] = field(default_factory=dict)
    """By the reading's `seq`; see `Condition.reads_histograms`."""
    layouts: Sequence[Any] = ()
    """By the reading's `layout`: its dtype, shape and shard."""

    def histogram(self, row: int) -> Histogram | None:
        return self.histograms.get(int(self.rows["seq"][row]))

    def slot(self, row: int) -> Slot:
        return self.slots[int(self.rows["slot"][row])]

    def values(self, fields: Sequence[str]) -> NDArray[np.float64]:
        """One field, or the largest magnitude among several; NaN where nothing was measured."""
        summary = self.rows["summary"]
        columns = [summary[name].astype(np.float64) for name in fields]
        values = columns[0] if len(columns) == 1 else np.abs(columns).max(axis=0)
        return np.where(summary["flags"] & MEASURED, values, np.nan)

    def are_of(self, tensors: Collection[str]) -> NDArray[np.bool_]:
        slots, inverse = np.unique(self.rows["slot"], return_inverse=True)
        return np.array([self.slots[slot].tensor in tensors for slot in slots.tolist()])[inverse]
