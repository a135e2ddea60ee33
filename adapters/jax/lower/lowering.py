"""One call of JAX's lowering, with every argument of the program in its place.

From 0.12.2, JAX drops a program's unused arguments, and turns its refs into inputs and outputs,
before it calls the function that we wrap. Batches and replays go by an argument's position in the
user's call, so the dropped ones are put back while we rewrite the program, and taken out after.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from jax.extend.core import ClosedJaxpr, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.jaxprs import without_taps


@dataclass(frozen=True)
class Lowering:
    lower: Callable[..., Any]
    closed: ClosedJaxpr
    arguments: Sequence[Any]
    """The caller's name, the function's, shardings and layouts in and out, and what is donated."""
    options: dict[str, Any]

    def present(self) -> list[bool]:
        """For each argument, and then each ref that is closed over, whether JAX has passed it."""
        if (kept := self.options.get("kept_var_idx")) is None:
            return [True] * len(self.closed.in_avals)
        arguments = [i in kept for i in range(len(self.options["all_args_info"].in_avals))]
        return arguments + [True] * (len(self.closed.in_avals) - len(kept))

    def widen(self, passed: Iterable[Any], absent: Callable[[int], Any]) -> list[Any]:
        remaining = iter(passed)
        return [next(remaining) if has else absent(i) for i, has in enumerate(self.present())]

    @property
    def name(self) -> str:
        return str(self.arguments[1])

    def shardings(self) -> list[Any]:
        return self.widen(self.arguments[2], lambda _: compat.UNSPECIFIED)

    def donated(self) -> list[bool]:
        return self.widen(self.arguments[-1], lambda _: False)

    def program(self) -> ClosedJaxpr:
        if all(self.present()):
            return self.closed
        jaxpr, every = self.closed.jaxpr, self.options["all_args_info"]
        invars = self.widen(jaxpr.invars, lambda i: Var(every.in_avals[i]))
        names = jaxpr.debug_info.safe_arg_names(len(jaxpr.invars))
        all_names = every.debug_info.safe_arg_names(len(every.in_avals))
        return _with_inputs(self.closed, invars, self.widen(names, all_names.__getitem__))

    def untapped(self) -> ClosedJaxpr:
        """The program as it would have been traced without us."""
        jaxpr = without_taps(self.closed.jaxpr)
        if jaxpr is self.closed.jaxpr:
            return self.closed
        if "kept_var_idx" in self.options:  # JAX has removed dead code, but taps kept some alive
            jaxpr = compat.without_dead_code(jaxpr)
        return ClosedJaxpr(jaxpr, self.closed.consts)

    def with_extras(self, closed: ClosedJaxpr, outputs: int) -> Any:
        """Lowers `program()` after it has gained a first argument, and `outputs` first outputs."""
        present = [True, *self.present()]
        if not all(present):
            names = closed.jaxpr.debug_info.safe_arg_names(len(present))
            invars = compress(closed.jaxpr.invars, present)
            closed = _with_inputs(closed, invars, compress(names, present))
        caller, name, shardings, out_shardings, layouts, out_layouts, donated = self.arguments
        whole = self.lower(
            closed,
            caller,
            name,
            (compat.UNSPECIFIED, *shardings),
            (*[compat.UNSPECIFIED] * outputs, *out_shardings),
            (None, *layouts),
            (*[None] * outputs, *out_layouts),
            (False, *donated),
            **self.options | self._shifted_options(closed.in_avals[0], outputs),
        )
        # Were JAX to count the arguments differently, every launch would fail, past our guards.
        counted = whole.compile_args
        if len(counted["kept_var_idx"]) + _closed_over(counted) != len(counted["global_in_avals"]):
            raise RuntimeError("this version of JAX does not count the argument that we add")
        return whole

    def _shifted_options(self, aval: Any, outputs: int) -> dict[str, Any]:
        """The options that name arguments and outputs by their position."""
        if "kept_var_idx" not in self.options:
            return {}
        every, refs = self.options["all_args_info"], self.options["mut"]
        names = "debug_agent", *every.debug_info.safe_arg_names(len(every.in_avals))
        info = every.debug_info._replace(arg_names=names)
        shifted = {
            "all_args_info": every._replace(in_avals=(aval, *every.in_avals), debug_info=info),
            "kept_var_idx": frozenset([0, *(i + 1 for i in self.options["kept_var_idx"])]),
        }
        if refs is not None:
            shifted["inout_aliases"] = None, *_shift(self.options["inout_aliases"], outputs)
            shifted["mut"] = refs._replace(out_mut=(*[None] * outputs, *_shift(refs.out_mut, 1)))
        return shifted


def _with_inputs(closed: ClosedJaxpr, invars: Iterable[Var], names: Iterable[str]) -> ClosedJaxpr:
    info = closed.jaxpr.debug_info._replace(arg_names=tuple(names))
    return ClosedJaxpr(closed.jaxpr.replace(invars=list(invars), debug_info=info), closed.consts)


def _closed_over(compile_args: dict[str, Any]) -> int:
    """How many refs the program closes over. JAX passes them after its arguments."""
    return 0 if (refs := compile_args["mut"]) is None else len(refs.in_mut)


def _shift(positions: Iterable[int | None], by: int) -> list[int | None]:
    return [None if position is None else position + by for position in positions]
