"""Marks what only tracing can tell: whose parameter an array is, and what `jax.grad` was given.

A mark is a weak tap that is never armed. `parameters` reads the marks out of the finished program.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from debug_agent.adapters.jax.trace.linen import hide_taps_from_scan
from debug_agent.adapters.jax.trace.taps import Tap, Visit, sink_p
from debug_agent.adapters.sdk import Guard, children

WEIGHT, BUFFER = "mark weight", "mark buffer"
PRIMAL, LOSS, GRADIENT = "mark primal", "mark loss", "mark gradient"
"""The `tensor` of a mark. The last three share a visit; a primal has its gradient's path."""
MARKS = frozenset({WEIGHT, BUFFER, PRIMAL, LOSS, GRADIENT})

Held = Iterator[tuple[str, str, Any]]
"""Marks with their paths and values."""


def mark_parameters(module: Any, bases: tuple[type, ...], outermost: bool) -> None:
    """An outermost module also marks its submodules' arrays, in case those are never called."""
    visit = Visit()
    if isinstance(module, bases):
        found = _in_attributes(vars(module), "", () if outermost else bases, bases, {id(module)})
    else:
        found = _in_collections(module.variables, outermost)
    for kind, path, value in found:
        _mark(visit, kind, path, value)


def marking_vjp(guard: Guard, vjp: Callable[[], Any], primals: Any) -> tuple[Any, ...]:
    """Calls `vjp`. A mark goes before the uses of its value, or it would be pruned as unused."""
    visit = Visit()

    def mark_each(kind: str, tree: Any) -> None:
        with guard:
            for number, leaf in enumerate(jax.tree.leaves(tree)):
                _mark(visit, kind, str(number), leaf)

    def marking(cotangent: Any) -> Any:
        mark_each(LOSS, loss)
        gradients = pullback(cotangent)
        mark_each(GRADIENT, gradients)
        return gradients

    mark_each(PRIMAL, primals)
    loss, pullback, *aux = vjp()
    return loss, marking, *aux


def _mark(visit: Visit, kind: str, path: str, value: Any) -> None:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact):
        hide_taps_from_scan()
        sink_p.bind(value, tap=Tap(visit, kind, path))


def _in_collections(variables: Mapping[str, Any], nested: bool) -> Held:
    """linen keeps a submodule's variables in a mapping beside the module's own."""

    def within(kind: str, held: Mapping[str, Any], prefix: str) -> Held:
        for name, value in held.items():
            if not isinstance(value, Mapping):
                yield from _arrays(kind, f"{prefix}{name}", value)
            elif nested:
                yield from within(kind, value, f"{prefix}{name}.")

    for collection, held in list(variables.items()):
        if isinstance(held, Mapping):
            yield from within(WEIGHT if collection == "params" else BUFFER, held, "")


def _in_attributes(
    holder: Any, prefix: str, skip: tuple[type, ...], bases: tuple[type, ...], seen: set[int]
) -> Held:
    nnx: Any = sys.modules.get("flax.nnx")
    for key, value in vars(holder).items() if isinstance(holder, bases) else children(holder):
        path = f"{prefix}{key}"
        if nnx and isinstance(value, nnx.Variable):
            yield from _arrays(WEIGHT if isinstance(value, nnx.Param) else BUFFER, path, value)
        elif isinstance(value, jax.Array):
            # Equinox does not tell weights from other arrays, and a mask may well hold -inf.
            is_fixed = "mask" in str(key).lower() or (nnx and isinstance(holder, nnx.Module))
            yield BUFFER if is_fixed else WEIGHT, path, value
        elif id(value) not in seen and not isinstance(value, skip):
            seen.add(id(value))
            if isinstance(value, (*bases, list, tuple, dict)):
                yield from _in_attributes(value, f"{path}.", skip, bases, seen)


def _arrays(kind: str, path: str, value: Any) -> Held:
    """A box around one array, such as `nn.Partitioned`, adds nothing to its path."""
    found = jax.tree.leaves_with_path(value)
    for keys, leaf in found:
        inner = jax.tree_util.keystr(keys, simple=True, separator=".")
        yield kind, f"{path}.{inner}" if len(found) > 1 else path, leaf
