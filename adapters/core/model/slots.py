"""Numbers the tensors of each site, so that a reading needs no names."""

import itertools
from typing import NamedTuple

from debug_agent.protos.readings import Slot

MAX_SLOTS = 1 << 21


class Shard(NamedTuple):
    device: str
    offset: tuple[int, ...]
    global_shape: tuple[int, ...]
    replica: int


Layout = tuple[str, tuple[int, ...], Shard | None]
"""A tensor's dtype, shape and shard. These may change with every call, so no slot holds them."""


class TensorKey(NamedTuple):
    """Which tensor a row describes: a slot and a layout, written out."""

    site: str
    tensor: str
    path: str
    phase: str
    dtype: str
    shape: tuple[int, ...]
    shard: Shard | None = None

    @classmethod
    def of(cls, slot: Slot, layout: Layout) -> "TensorKey":
        return cls(*slot[:4], *layout)


class Slots(dict[int, Slot]):
    """Every slot of the process, by number."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()

    def add(self, slot: Slot) -> int:
        if len(self) >= MAX_SLOTS:
            raise OverflowError(
                f"there are over {MAX_SLOTS} different tensors to record; keep step numbers and "
                "other changing values out of site names and dictionary keys"
            )
        self[number := next(self._numbers)] = slot
        return number


class SiteSlots(dict[tuple[str, str, str], int]):
    """One site's slots by (tensor, path, phase). A slot is made when it is first looked up."""

    __slots__ = ("_all", "_site", "_type")

    def __init__(self, slots: Slots, site: str, site_type: str) -> None:
        self._all, self._site, self._type = slots, site, site_type

    def __missing__(self, key: tuple[str, str, str]) -> int:
        return self.setdefault(key, self._all.add(Slot(self._site, *key, self._type)))
