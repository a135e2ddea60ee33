"""Counts the recompiles that probes cause: each combination of probes is a different lazy graph."""

import time
from collections.abc import Callable

from debug_agent.adapters.sdk import TENSOR_ACTIONS, Probe, ProbeState, Sites, Steps
from debug_agent.adapters.torch_xla import compat

_IN_GRAPH = TENSOR_ACTIONS | {"name"}
MAX_COMBINATIONS = 4096


class Costs:
    def __init__(self, steps: Steps, sites: Sites) -> None:
        self._steps = steps
        self._sites = sites
        self._fired: dict[ProbeState, int] = {}
        self._combinations: set[frozenset[Probe]] = set()
        self._compilations, self._seconds, self._step = 0, 0.0, 0

    def before_graph(self) -> tuple[bool, Callable[[], None]]:
        """Returns whether the next graph's set of probes is new, and a callback for afterwards."""
        before, self._fired = self._fired, {s: s.fired for s in self._sites.probes}
        probes = frozenset(
            state.probe
            for state, fired in self._fired.items()
            if fired != before.get(state, 0) and state.probe.actions & _IN_GRAPH
        )
        # The very first graph had to be compiled anyway.
        switched = bool(self._combinations) and probes not in self._combinations
        compiled, began = compat.counter("UncachedCompile"), time.perf_counter()
        cached = compat.counter("CachedCompile")

        def after() -> None:
            count = compat.counter("UncachedCompile") - compiled
            ran = count > 0 or compat.counter("CachedCompile") != cached
            if ran and len(self._combinations) < MAX_COMBINATIONS:
                self._combinations.add(probes)
            if switched and count > 0:
                self._compilations += count
                self._seconds += time.perf_counter() - began
                self._step = self._steps.number

        return switched, after

    def remarks(self) -> list[str]:
        if not self._compilations:
            return ["switching a probe compiles its graph once more"] if self._fired else []
        plural = "" if self._compilations == 1 else "s"
        return [
            f"switching probes has cost {self._compilations} compilation{plural} "
            f"({self._seconds:.1f} s), the last at step {self._step}"
        ]
