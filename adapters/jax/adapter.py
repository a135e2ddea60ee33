"""Puts the parts of the JAX adapter together."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters.core import scopes
from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.identity import Placement
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.compiler import Compiler
from debug_agent.adapters.jax.launches import Launches
from debug_agent.adapters.jax.places import Place, Position, Segment
from debug_agent.adapters.jax.steps import Steps
from debug_agent.adapters.jax.taps import FROM_DEVICE, Tap, Visit, sink_p
from debug_agent.adapters.jax.tracing import SCOPE, Tracing
from debug_agent.adapters.jax.values import tap_outputs
from debug_agent.protos.runs import LAUNCH_VARIABLE


class _HoldsArrays(type):
    def __instancecheck__(cls, value: object) -> bool:
        try:
            return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            return False


class _Pytree(metaclass=_HoldsArrays):
    """Any pytree with an array in it, including those that only JAX knows how to open."""


class JaxAdapter(Adapter):
    tensor_types = (jax.Array, _Pytree)

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        steps = Steps(runtime)
        self.tracing = Tracing(runtime.guard, steps, lambda: Visit(self._record_concrete))
        self.tracing.everything = LAUNCH_VARIABLE in os.environ
        self._launches = Launches(runtime, steps)
        self._compiler = Compiler(runtime, self.tracing, self._launches)
        self._recompiles: list[str] = []
        jax.clear_caches()  # what was traced before now has no taps

    def adopt(self, model: object, name: str) -> bool:
        adopted = self.tracing.modules.adopt(model, name)
        if adopted and not self.tracing.everything:
            self.tracing.everything = True
            jax.clear_caches()
        return adopted

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        if site.watch is None and compat.is_eager():
            return value
        held = tuple(FROM_DEVICE if isinstance(extra, jax.Array) else extra for extra in extras)
        visit = Visit(self._record_concrete, site, held)
        with jax.named_scope(Segment(site.name)):
            for number, extra in enumerate(extras):
                if held[number] is FROM_DEVICE:
                    sink_p.bind(extra, tap=Tap(visit, "extra", str(number)))
            return tap_outputs(visit, value)

    @contextmanager
    def scope(self, site: Site) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(SCOPE(scopes.prefix.get()))
            stack.enter_context(jax.named_scope(Segment(site.name, "scope", source=site.source)))
            if site.watch is not None and site.watch.name and not compat.is_staging():
                stack.enter_context(jax.profiler.TraceAnnotation(site.name))
                self.runtime.recorder.count(site.watch.name)
            yield

    def fetch(self, tensor: Any, deliver: Callable[[NDArray[Any]], None]) -> None:
        if isinstance(tensor, jax.core.Tracer) or not isinstance(tensor, jax.Array):
            self.runtime.recorder.outbox.lose("notes")
            self.runtime.guard.report("note cannot store a traced value; return it, or use inspect")
            return
        with compat.no_mesh():  # a copy, since the program may donate the original
            copy = jax.device_put(tensor.addressable_data(0), may_alias=False)
        self.runtime.reader.submit(lambda: deliver(np.asarray(jax.device_get(copy))))

    def rebind(self) -> None:
        stale = {program: program.lacks() for program in list(self._compiler.programs)}
        if names := sorted({program.name for program, states in stale.items() if states}):
            probes = sorted({state.probe.name for states in stale.values() for state in states})
            self._recompiles = [
                f"{', '.join(probes)} needed taps that {', '.join(names)} lacked, which cost a "
                "recompile (compile again whatever was compiled ahead of time)"
            ]
            self._compiler.programs.clear()
            jax.clear_caches()

    def end_step(self) -> None:
        self._compiler.compilations.settle()

    def flush(self) -> None:
        self._compiler.compilations.settle()

    def remarks(self) -> list[str]:
        because = self._compiler.backend.portable_because
        return [f"portable path: {because}"] * bool(because) + self._recompiles

    def placement(self) -> Placement | None:
        process = compat.process()
        return None if process is None else Placement(process[0], compat.agree, size=process[1])

    def close(self) -> None:
        self._compiler.close()
        self.tracing.modules.close()

    def _record_concrete(self, tap: Tap, x: jax.Array) -> None:
        if self.runtime.closed:
            return
        with self.runtime.guard:
            site = tap.visit.site
            if site is None:
                place = Position(Place()).advance(compat.current_name_stack()).place
                site = self.runtime.sites.declare(place.name, "jax", place.type, place.source)
            self._launches.record_concrete(site, tap, x)
