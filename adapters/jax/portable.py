"""Taps for backends without our handler, in plain array operations.

A tap reduces its shard on the device, if its gate is open, and appends a row to the ticket. The end
of the program sends the rows to the host in one callback. Only dumps and spans call out on the way.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from debug_agent.adapters.core import portable
from debug_agent.adapters.jax import compat, tickets
from debug_agent.adapters.jax.mailbox import COUNTS, FIGURES, Mailbox, Rows
from debug_agent.adapters.jax.taps import TAP
from debug_agent.adapters.native import DTYPES

Send = Callable[..., Any]
"""Gives arrays to the host, and returns an int32 zero once it has them."""


def record(
    rows: Rows,
    index: int,
    places: list[list[int]],
    platform: str,
    send: Send | None,
    ticket: Any,
    x: Any,
) -> Any:
    gate, written = ticket[tickets.GATES + index], ticket[tickets.ROWS]
    figures = jnp.zeros(COUNTS + FIGURES, jnp.int32)
    if x.size and x.dtype.name in DTYPES:
        wide = x.dtype.itemsize >= 4 and x.dtype != jnp.float32 and platform != "tpu"
        figures = _when(gate & tickets.SUMMARY, lambda: _reduce(x, wide), figures)
        figures = _when(gate & tickets.CHECKSUM, lambda: figures.at[3].set(_checksum(x)), figures)
    sent = jnp.int32(0)
    if send is not None:
        suspect = (gate & tickets.SUMMARY != 0) & (figures[0] != x.size)
        wanted = gate & jnp.where(suspect, tickets.VALUE_IF_NONFINITE, 0) | gate & tickets.VALUE
        head = ticket[: tickets.GATES]
        sent += _when(wanted, lambda: send(head, x), sent)
        # An element goes along, so that the time is not taken before the value is ready.
        sent += _when(gate & tickets.TIME, lambda: send(head, x.ravel()[:1], head), sent)
    place = jnp.array(places, jnp.int32)[ticket[tickets.DEVICE] % len(places)]
    row = jnp.concatenate([jnp.array([index], jnp.int32), figures, place])
    start = rows.start + jnp.minimum(written, rows.capacity) * rows.width
    ticket = lax.dynamic_update_slice(ticket, row, [start])
    return lax.dynamic_update_slice(ticket, (written + (gate != 0) + sent)[None], [tickets.ROWS])


def finish(mailbox: Mailbox, devices: int, ticket: Any) -> Any:
    send = sender(mailbox.receive_rows)

    def on_device(ticket: Any) -> Any:
        return _when(ticket[tickets.LAUNCH], lambda: send(ticket), jnp.int32(0))

    if devices == 1:
        return on_device(ticket)
    mesh = jax.sharding.AbstractMesh((devices,), ("debug_agent",))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(on_device, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(
            ticket
        )


def _when(condition: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    return lax.cond(condition != 0, compute, lambda: otherwise)


def _reduce(x: Any, wide: bool) -> Any:
    counts, floats = portable.reduce(jnp, x.astype(jnp.float64 if wide else jnp.float32))
    words = lax.bitcast_convert_type(jnp.stack(floats), jnp.int32).ravel()
    head = jnp.stack([*counts, 0, int(wide)]).astype(jnp.int32)
    return jnp.concatenate([head, words, jnp.zeros(FIGURES - words.size, jnp.int32)])


def _checksum(x: Any) -> Any:
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    word = {1: jnp.uint8, 2: jnp.uint16}.get(x.dtype.itemsize, jnp.int32)
    words = lax.bitcast_convert_type(x, word).astype(jnp.int32).ravel()
    positions = jnp.arange(1, words.size + 1, dtype=jnp.int32)
    with jax.enable_x64(False):
        return portable.checksum(jnp, words, positions)


def sender(receiver: Callable[..., Any] | int) -> Send:
    """`receiver` is a function, or the number that the enclosing program has for one."""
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
