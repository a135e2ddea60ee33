"""What we know about one lowered program. The executable only knows its taps by number, so one
that comes out of JAX's persistent cache cannot report under another program's names."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from debug_agent.adapters.core.plan import Selector
from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.jax.shards import Manual
from debug_agent.adapters.jax.taps import Tap


@dataclass(frozen=True)
class Point:
    """A tap at its place in a program."""

    site: Site
    tap: Tap
    aval: Any
    manual: Manual | None = None


@dataclass(eq=False)
class Program:
    name: str
    function: Hashable
    counts_steps: bool = False
    differentiates: bool = False
    points: list[Point] = field(default_factory=list)
    readings: int = 0
    """How many a launch can make on one device, counting `WHILE_TRIPS` for an open-ended loop."""
    sites: dict[Site, None] = field(default_factory=dict)
    unarmed: list[tuple[Site, Tap]] = field(default_factory=list)
    op_selectors: frozenset[tuple[Selector, frozenset[str]]] = frozenset()

    def lacks(self) -> list[Any]:
        """The states of the probes that want a tap which this program was compiled without."""
        lacking = [
            state
            for site, tap in self.unarmed
            if site.standing is not None
            for state in wanting(site.standing, tap)
        ]
        return lacking + [
            state
            for site in self.sites
            if site.standing_ops
            for state in site.probes
            if state.probe.selector.chooses_ops
            and (state.probe.selector, state.probe.tensors) not in self.op_selectors
        ]


def wanting(watch: Watch, tap: Tap) -> tuple[Any, ...]:
    order = watch.orders.get(tap.tensor)
    return (order.probes if order else ()) + (watch.trace if tap.edge else ())
