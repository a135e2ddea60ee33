"""Taps for backends without our handler, in plain array operations.

A tap reduces its shard on the device, and appends a row to the gate vector, which the program
returns as a hidden output. The gate only decides whether the row is kept: on a GPU, XLA's
conditional makes the host wait for its predicate. Only a tap that was compiled for dumps, calls or
spans has a conditional, and a callback inside it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.lower import gate_vectors
from debug_agent.adapters.jax.lower.receiver import CHECKSUM_AT, FIGURES, SUMMARY_WORDS, Rows
from debug_agent.adapters.jax.trace.taps import TAP
from debug_agent.adapters.sdk import DTYPES, portable
from debug_agent.protos.histogram import counts_by_value

Send = Callable[..., Any]
"""Gives arrays to the host, and returns an int32 zero once it has them."""


def record(
    rows: Rows,
    index: int,
    abilities: int,
    places: list[list[int]],
    platform: str,
    send: Send | None,
    gate_vector: Any,
    x: Any,
) -> Any:
    gate, written = gate_vector[gate_vectors.GATES + index], gate_vector[gate_vectors.ROWS]
    device = gate_vector[gate_vectors.DEVICE] % len(places)
    summary, nonfinite = jnp.zeros(SUMMARY_WORDS, jnp.int32), jnp.bool_(False)
    counts = [jnp.zeros(portable.CELLS, jnp.int32)] if rows.has_histograms else []
    if abilities & gate_vectors.SUMMARY and x.size and x.dtype.name in DTYPES:
        shapes = np.array([place[1 + x.ndim :] for place in places], _counter(x))
        shape = x.shape if (shapes == x.shape).all() else tuple(jnp.asarray(shapes)[device])
        wide = x.dtype.itemsize >= 4 and x.dtype != jnp.float32 and platform != "tpu"
        summary, nonfinite = _reduce(x, shape, wide)
        if abilities & gate_vectors.CHECKSUM:
            summary = summary.at[CHECKSUM_AT].set(_checksum(x, shape))
        if abilities & gate_vectors.HISTOGRAM:
            counts = [_count(x, shape, wide)]
    sent, head = jnp.int32(0), gate_vector[: gate_vectors.GATES]
    if send is not None and abilities & (gate_vectors.VALUE | gate_vectors.VALUE_IF_NONFINITE):
        wanted = gate_vectors.VALUE | nonfinite.astype(jnp.int32) * gate_vectors.VALUE_IF_NONFINITE
        sent += _when(gate & wanted, lambda: send(head, x))
    if send is not None and abilities & gate_vectors.TIME:
        # Passing one element makes the callback wait for the value before it takes the time.
        sent += _when(gate & gate_vectors.TIME, lambda: send(head, x.ravel()[:1], head))
    place = jnp.asarray(np.array(places, np.int64).view(np.int32))[device]
    row = jnp.concatenate([jnp.array([index], jnp.int32), summary, *counts, place])
    start = rows.start + jnp.minimum(written, rows.capacity) * rows.width
    gate_vector = lax.dynamic_update_slice(gate_vector, row, [start])
    return lax.dynamic_update_slice(
        gate_vector, (written + (gate != 0) + sent)[None], [gate_vectors.ROWS]
    )


def _when(condition: Any, send: Callable[[], Any]) -> Any:
    return lax.cond(condition != 0, send, lambda: jnp.int32(0))


def _counter(x: Any) -> Any:
    """The narrowest type that can count the elements: accelerators are slow with 64 bits."""
    return np.int32 if x.size < 2**31 else np.int64


def _fill_padding(x: Any, shape: Sequence[Any], value: float) -> Any:
    """XLA pads an uneven shard. `shape` is that of the real part, and may differ by device."""
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            x = jnp.where(lax.broadcasted_iota(size.dtype, x.shape, axis) < size, x, value)
    return x


def _reduce(x: Any, shape: Sequence[Any], wide: bool) -> tuple[Any, Any]:
    """The words of a summary, and whether there is a NaN or an inf."""
    # Padding becomes inf, which no statistic sees: infs are counted as what is left of `shape`.
    x = _fill_padding(x.astype(jnp.float64 if wide else jnp.float32), shape, math.inf)
    with compat.setting(jax.enable_x64, wide or _counter(x) is np.int64):
        counts, floats = portable.reduce(jnp, x)
    counted = jnp.stack(counts)
    halves = jnp.stack([counted, counted >> 31 >> 1], axis=1).astype(jnp.int32).ravel()
    figures = lax.bitcast_convert_type(jnp.stack(floats), jnp.int32).ravel()
    rest = jnp.array([0, wide], jnp.int32), jnp.pad(figures, (0, FIGURES - figures.size))
    return jnp.concatenate([halves, *rest]), counts[0] != math.prod(shape)


def _count(x: Any, shape: Sequence[Any], wide: bool) -> Any:
    values = _fill_padding(x.astype(jnp.float64 if wide else jnp.float32), shape, math.inf)
    with compat.setting(jax.enable_x64, wide):
        if counts_by_value(x.dtype.name):
            cells = portable.value_cells(jnp, values)
        else:
            bits = lax.bitcast_convert_type(values, jnp.int64 if wide else jnp.int32)
            cells = portable.float_cells(jnp, values, bits)
        counts = jnp.zeros(portable.CELLS, jnp.int32).at[cells.astype(jnp.int32)]
        return counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False)


def _checksum(x: Any, shape: Sequence[Any]) -> Any:
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    word = {1: jnp.uint8, 2: jnp.uint16}.get(x.dtype.itemsize, jnp.int32)
    words = lax.bitcast_convert_type(x, word).astype(jnp.int32)
    positions = jnp.zeros(words.shape, _counter(words))
    for axis, size in enumerate([*shape, *words.shape[x.ndim :]]):
        positions = positions * size + lax.broadcasted_iota(positions.dtype, words.shape, axis)
    # A word of 0 at position 0 adds nothing.
    words, positions = (_fill_padding(v, shape, 0) for v in (words, positions + 1))
    positions = positions.astype(jnp.int32)
    with compat.setting(jax.enable_x64, False):
        return portable.checksum(jnp, words, positions)


def sender(receiver: Callable[..., Any] | int) -> Send:
    """`receiver` is a host function, or its index from `compat.add_callback`."""
    return partial(_send_p.bind, receiver=receiver)


def _lower_send(ctx: Any, *operands: Any, receiver: Callable[..., Any] | int) -> Sequence[Any]:
    if not isinstance(receiver, int):
        return list(compat.lower_callback(ctx, receiver, operands))
    target = compat.callback_target(ctx.module_context.platforms[0])
    rule: Any = jax.ffi.ffi_lowering(target, has_side_effect=True)
    return list(rule(ctx, *operands, index=np.uint64(receiver)))


_send_p = Primitive("debug_agent_send")
_send_p.def_effectful_abstract_eval(lambda *_, **__: (compat.plain_aval([], jnp.int32), {TAP}))
mlir.register_lowering(_send_p, _lower_send, cacheable=False)
