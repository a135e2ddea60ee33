"""Matches a call that activation checkpointing recomputes to the original forward call."""

from collections import defaultdict
from typing import NamedTuple

from debug_agent.adapters.sdk import Site
from debug_agent.adapters.torch import compat

MAX_REMEMBERED = 1000


class _Call(NamedTuple):
    number: int
    segment: int
    node: int
    """Autograd's sequence number at the time of the call."""


class Checkpoints:
    """Segments are recomputed in reverse order, but the calls within a segment in forward order."""

    def __init__(self) -> None:
        self._calls: defaultdict[Site, list[_Call]] = defaultdict(list)

    def remember(self, site: Site, number: int) -> None:
        segment = compat.checkpoint_segment()
        if segment is not None and len(self._calls[site]) < MAX_REMEMBERED:
            self._calls[site].append(_Call(number, segment, compat.sequence_number()))

    def repeated_call(self, site: Site) -> int | None:
        """The original call's number. The running node was made in its segment, or just before."""
        made, calls = compat.running_node_number(), self._calls.get(site)
        if made is None or not calls:
            return None
        call = min(calls, key=lambda c: abs(c.node - made - 1))
        if call.segment:
            call = next(c for c in calls if c.segment == call.segment)
        calls.remove(call)
        return call.number

    def clear(self) -> None:
        self._calls.clear()
