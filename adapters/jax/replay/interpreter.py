"""Runs a jaxpr one equation at a time, on one device, and with none of its effects."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.replay.origins import Origins, Value
from debug_agent.adapters.jax.run.history import ON_OTHER_HOSTS
from debug_agent.adapters.jax.trace.jaxprs import closed_bodies
from debug_agent.adapters.jax.trace.name_stack import Position, ScopeEntry, is_differentiated
from debug_agent.adapters.jax.trace.taps import sink_p

MAX_TRIPS = 100_000

_PLACING = {"sharding_constraint", "layout_constraint", "reshard", "mesh_cast", "device_put"}
_DTYPE_KEYS = ("dtype", "new_dtype", "out_dtype", "preferred_element_type")
_BY_BITS = {"bitcast_convert_type", "nextafter", "ffi_call", "pallas_call"}


class CannotReplayError(Exception):
    """Its message is for the user."""


class Where(NamedTuple):
    """Where an equation stands in a run of the program."""

    position: Position = Position(ScopeEntry())
    eqns: tuple[JaxprEqn, ...] = ()
    """The equations that call it, outermost first, then the equation itself."""
    loops: tuple[tuple["Where", int], ...] = ()
    """The loops around it, outermost first, each with its iteration."""
    is_differentiated: bool = False
    jaxpr: Jaxpr | None = None
    """The jaxpr that holds the equation."""


class Interpreter:
    def __init__(
        self, put: Callable[[Any], Any], wider: dict[Any, Any], progress: Callable[[], None]
    ) -> None:
        """`put` moves an array to the replay's device. `wider` maps dtypes to those to use."""
        self.origins = Origins()
        self.dtypes: set[Any] = set()
        """The dtypes of all results so far."""
        self._put = put
        self._wider = wider
        self._progress = progress
        self.has_gone_backward = False
        self.results: list[Value] = []
        """The program's, once it has run to its end."""

    def run(self, closed: ClosedJaxpr, arguments: Sequence[Any]) -> Iterator[tuple[int, Value]]:
        """Yields the index and the value of each tap as it is reached."""
        pairs = zip(arguments, closed.in_avals, strict=True)
        given = [self.origins.given(self._load(x, aval), True) for x, aval in pairs]
        self.results = yield from self._call(closed, given, Where(Position(ScopeEntry())))

    def _call(self, closed: ClosedJaxpr, given: Sequence[Value], outer: Where) -> Any:
        jaxpr = closed.jaxpr
        values: dict[Any, Value] = dict(zip(jaxpr.invars, given, strict=True))
        for var, const in zip(jaxpr.constvars, closed.consts, strict=True):
            values[var] = self.origins.given(self._load(const, var.aval), False)
        last_use = {x: eqn for eqn in jaxpr.eqns for x in eqn.invars if isinstance(x, Var)}
        results = {x for x in jaxpr.outvars if isinstance(x, Var)}

        def read(atom: Any) -> Value:
            if isinstance(atom, Var):
                return values[atom]
            return self.origins.given(self._load(atom.val, atom.aval), False)

        for eqn in jaxpr.eqns:
            self._progress()
            inputs = [*map(read, eqn.invars)]
            if eqn.primitive is sink_p:
                yield eqn.params["index"], inputs[0]
            elif eqn.outvars or closed_bodies(eqn):  # any other only prints or calls back
                outputs = yield from self._equation(eqn, inputs, self._advance(outer, eqn, jaxpr))
                values.update(zip(eqn.outvars, outputs, strict=True))
            for x in eqn.invars:
                if isinstance(x, Var) and last_use[x] is eqn and x not in results:
                    values.pop(x, None)
        return [*map(read, jaxpr.outvars)]

    def _advance(self, outer: Where, eqn: JaxprEqn, jaxpr: Jaxpr) -> Where:
        stack = eqn.source_info.name_stack
        position = outer.position.advance(stack)
        self.has_gone_backward |= position.phase != "forward"
        under_grad = outer.is_differentiated or is_differentiated(stack)
        return Where(position, (*outer.eqns, eqn), outer.loops, under_grad, jaxpr)

    def _equation(self, eqn: JaxprEqn, inputs: list[Value], where: Where) -> Any:
        name, inner = eqn.primitive.name, closed_bodies(eqn)
        if name == "shard_map":
            raise CannotReplayError("the program uses shard_map or pmap, which a replay cannot run")
        if name == "scan":
            return (yield from self._scan(eqn, inner[0], inputs, where))
        if name == "while":
            return (yield from self._while(eqn, inner, inputs, where))
        if name == "cond":
            return (yield from self._call(inner[int(inputs[0].array)], inputs[1:], where))
        if inner:
            return (yield from self._call(inner[0], inputs, where))
        if name in _PLACING:
            return inputs
        if eqn.effects or "callback" in name:
            raise CannotReplayError(
                f"the program needs the result of {name}, which is not run twice"
            )
        results = self._bind(eqn, inputs)
        self.dtypes.update(result.dtype for result in results)
        return [self.origins.computed(name, where, inputs, result) for result in results]

    def _bind(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Any]:
        arrays, params = [value.array for value in inputs], dict(eqn.params)
        params.update({key: None for key in ("sharding", "out_sharding") if key in params})
        has_body = any(isinstance(value, Jaxpr | ClosedJaxpr) for value in params.values())
        if self._wider and (has_body or eqn.primitive.name in _BY_BITS):
            types: list[Any] = [atom.aval for atom in eqn.invars]
            arrays = [_cast(x, aval.dtype) for x, aval in zip(arrays, types, strict=True)]
        elif self._wider:
            params.update(
                {k: self._wider[params[k]] for k in _DTYPE_KEYS if self._widens(params, k)}
            )
            arrays = self._with_epsilon(eqn, arrays)
        results = eqn.primitive.bind(*arrays, **params)
        results = results if eqn.primitive.multiple_results else [results]
        return [_cast(x, self._wider.get(x.dtype, x.dtype)) for x in results]

    def _widens(self, params: dict[str, Any], key: str) -> bool:
        return isinstance(params.get(key), np.dtype) and params[key] in self._wider

    def _with_epsilon(self, eqn: JaxprEqn, arrays: list[Any]) -> list[Any]:
        """Adds 1e-8 in place of a float16 zero, which must be an epsilon that tracing rounded."""
        last: Any = eqn.invars[-1] if eqn.primitive.name == "add" else None
        if last is None or isinstance(last, Var) or last.aval.dtype != np.float16 or last.val != 0:
            return arrays
        return [arrays[0], self._put(np.asarray(1e-8, arrays[0].dtype))]

    def _scan(self, eqn: JaxprEqn, body: ClosedJaxpr, inputs: list[Value], where: Where) -> Any:
        consts, carried = compat.scan_sizes(eqn.params)
        carry, stacked = inputs[consts : consts + carried], inputs[consts + carried :]
        order, rows = range(eqn.params["length"]), {}
        for i in reversed(order) if eqn.params["reverse"] else order:
            given = [*inputs[:consts], *carry, *(self._row(value, i) for value in stacked)]
            results = yield from self._call(body, given, _iteration(where, i))
            carry, rows[i] = results[:carried], results[carried:]
        if not order:
            avals: list[Any] = [var.aval for var in eqn.outvars[carried:]]
            return carry + [Value(self._load(np.zeros(a.shape, a.dtype), a)) for a in avals]
        return [*carry, *map(self._stack, zip(*(rows[i] for i in order), strict=True))]

    def _while(
        self, eqn: JaxprEqn, inner: list[ClosedJaxpr], inputs: list[Value], where: Where
    ) -> Any:
        tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        for_test, for_step, carry = inputs[:tests], inputs[tests:][:steps], inputs[tests + steps :]
        for i in range(MAX_TRIPS):
            (going,) = yield from self._call(inner[0], for_test + carry, where)
            if not np.any(going.array):
                return carry
            new = yield from self._call(inner[1], for_step + carry, _iteration(where, i))
            pairs = zip(carry, new, strict=True)
            carry = [self._select(going, *p, where) for p in pairs] if going.array.ndim else new
        raise CannotReplayError(f"a while loop was still going after {MAX_TRIPS} trips")

    def _select(self, going: Value, old: Value, new: Value, where: Where) -> Value:
        """Under `vmap`, each element of the batch may leave a loop at another iteration."""
        axes = tuple(range(going.array.ndim))
        mask = jax.lax.broadcast_in_dim(going.array, new.array.shape, axes)
        chosen = jax.lax.select(mask, new.array, old.array)
        return self.origins.computed("select_n", where, [Value(mask), old, new], chosen)

    def _row(self, value: Value, i: int) -> Value:
        array = value.array[i] if _is_key(value.array) else self._put(np.asarray(value.array)[i])
        return Value(array, None if value.origins is None else np.asarray(value.origins[i]))

    def _stack(self, rows: Sequence[Value]) -> Value:
        arrays = [row.array for row in rows]
        array = jnp.stack(arrays) if _is_key(arrays[0]) else self._put(np.stack(arrays))
        return Value(array, self.origins.stacked(rows))

    def _load(self, value: Any, aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray):
            raise CannotReplayError(f"the program uses a {aval}, which a replay must not touch")
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            if not value.is_fully_replicated:
                raise CannotReplayError(ON_OTHER_HOSTS)
            value = value.addressable_data(0)
        if _is_key(aval):
            return self._put(value)
        return self._put(
            np.array(value, aval.dtype).astype(self._wider.get(aval.dtype, aval.dtype))
        )


def _iteration(loop: Where, number: int) -> Where:
    return loop._replace(loops=(*loop.loops, (loop, number)))


def _cast(array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else array.astype(dtype)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.extended))
