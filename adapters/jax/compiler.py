"""Stands between `jax.jit` and its tracing and lowering, which only run when a cache has missed."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.arming import Arming
from debug_agent.adapters.jax.backend import Backend
from debug_agent.adapters.jax.explain import Compilations, static_arguments
from debug_agent.adapters.jax.launches import Dispatcher, Launches
from debug_agent.adapters.jax.places import Place, Position
from debug_agent.adapters.jax.program import Program
from debug_agent.adapters.jax.prune import prune
from debug_agent.adapters.jax.sources import is_ours, is_own_function, library
from debug_agent.adapters.jax.survey import survey
from debug_agent.adapters.jax.taps import TAP
from debug_agent.adapters.jax.tracing import Tracing
from debug_agent.adapters.jax.weave import weave


class Compiler:
    def __init__(self, runtime: Runtime, tracing: Tracing, launches: Launches) -> None:
        self.backend = Backend(runtime.guard)
        self.compilations = Compilations(runtime)
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self._runtime = runtime
        self._tracing = tracing
        self._launches = launches
        self._jax_trace, self._jax_lower = getattr(*compat.TRACE), getattr(*compat.LOWER)
        setattr(*compat.TRACE, self._trace)
        setattr(*compat.LOWER, self._lower)

    def close(self) -> None:
        setattr(*compat.TRACE, self._jax_trace)
        setattr(*compat.LOWER, self._jax_lower)

    def _trace(self, fun: Any, options: Any, mesh: Any, info: Any, *rest: Any) -> Any:
        outermost, own, began = compat.is_eager(), False, time.perf_counter_ns()
        with self._runtime.guard:
            own = is_own_function(info.func_src_info)
        if own:
            with self._tracing.jitting(fun) as traced:
                result = self._jax_trace(traced, options, mesh, info, *rest)
        else:
            result = self._jax_trace(fun, options, mesh, info, *rest)
        if outermost and not is_ours(info.func_src_info):
            with self._runtime.guard:
                self._runtime.wake()
                avals, args, kwargs = rest
                statics, took = static_arguments(options, args, kwargs), time.perf_counter_ns()
                self.compilations.traced(fun, info, avals, statics, took - began)
        return result

    def _lower(self, closed: ClosedJaxpr, *arguments: Any, **options: Any) -> Any:
        def plain() -> Any:
            computation = self._jax_lower(closed, *arguments, **options)
            with guard:
                compat.forget_effect(computation, TAP)
            return computation

        guard, began, rewritten = self._runtime.guard, time.perf_counter_ns(), None
        if options["lowering_parameters"].for_export:
            return plain()
        with guard:
            self._runtime.wake()
            rewritten = self._rewrite(closed, arguments[1], options["lowering_platforms"])
        if rewritten is None:
            computation = plain()
        else:
            woven, ticket = rewritten
            computation = self._either(
                lambda: self._lower_woven(woven, ticket, arguments, options, plain), plain
            )
        if not is_ours(closed.jaxpr.debug_info.func_src_info):
            with guard:
                self._time(computation, closed, arguments[2], time.perf_counter_ns() - began)
        return computation

    def _rewrite(self, closed: ClosedJaxpr, name: str, platforms: Any) -> tuple[Any, Any] | None:
        """The program with its taps chained, and its hidden argument; None if it needs neither."""
        runtime, jaxpr = self._runtime, closed.jaxpr
        # Outside `jit`, a gradient's backward half is a program of its own, and no new call.
        phase = Position(Place()).advance(compat.current_name_stack()).phase
        found = survey(jaxpr, phase)
        counts = bool(found.places) or name == runtime.offered.step_source
        if runtime.closed or not (counts or TAP in jaxpr.effects):
            return None
        runtime.begin_step()
        for primitive in found.out_of_reach:
            runtime.guard.report(f"sites inside JAX's {primitive} cannot be probed")
        on_cpu = list(platforms or [jax.default_backend()]) == ["cpu"]
        program = Program(name, (name, jaxpr.debug_info.func_src_info))
        program.counts_steps = counts and phase == "forward"
        program.differentiates = found.differentiates
        armed = Arming(runtime, program, library(), on_cpu).run(prune(jaxpr), found)
        target, journal = self.backend.target(program, on_cpu)
        ticket = np.zeros(target.ticket_words, np.int32).view(compat.Argument)
        ticket.supply = Dispatcher(self._launches, program, target, journal)
        self.programs.add(program)
        return ClosedJaxpr(weave(armed, target), closed.consts), ticket

    def _lower_woven(
        self, woven: Any, ticket: Any, arguments: Any, options: Any, plain: Callable[[], Any]
    ) -> Any:
        api, name, shardings, out_shardings, layouts, out_layouts, donated = arguments
        first = (compat.UNSPECIFIED, *shardings), out_shardings, (None, *layouts), out_layouts
        computation = self._jax_lower(woven, api, name, *first, (False, *donated), **options)
        compat.forget_effect(computation, TAP)
        position, jax_compile = len(computation.const_args), computation.compile
        computation.const_args = [*computation.const_args, ticket]
        # JAX keeps the computation for as long as the jaxpr lives, and `plain` holds the jaxpr.
        fallback = [plain]

        def compile_woven(*args: Any, **kwargs: Any) -> Any:
            def ours() -> Any:
                executable = jax_compile(*args, **kwargs)
                compat.keep_argument_open(executable, position)
                fallback.clear()
                return executable

            def theirs() -> Any:
                computation.__dict__ = fallback.pop()().__dict__
                return computation.compile(*args, **kwargs)

            return self._either(ours, theirs) if fallback else ours()

        computation.compile = compile_woven
        return computation

    def _either(self, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
        """A failure is the program's own if it also happens without our taps, and is raised."""
        try:
            return ours()
        except Exception as error:  # noqa: BLE001
            failure = error
        result = theirs()
        with self._runtime.guard:
            raise RuntimeError(f"a JAX program runs without its taps: {failure}") from failure
        return result

    def _time(self, computation: Any, closed: ClosedJaxpr, shardings: Any, lowering: int) -> None:
        trace = self.compilations.lowered(closed.jaxpr.debug_info, closed.in_avals, shardings)
        compile_untimed, pending = computation.compile, [trace]

        def compile_timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter_ns()
            executable = compile_untimed(*args, **kwargs)
            if pending and not self._runtime.closed:  # later calls return the same executable
                with self._runtime.guard:
                    took = lowering + time.perf_counter_ns() - began
                    self.compilations.compiled(pending.pop(), computation, took)
            return executable

        computation.compile = compile_timed
