"""Lowers the chained taps: to the native handler or the portable path, on each device's shard."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.analyze import reductions
from debug_agent.adapters.jax.analyze.shards import tile
from debug_agent.adapters.jax.lower import gate_vectors, portable, scalars
from debug_agent.adapters.jax.lower.receiver import HostReceiver, Rows
from debug_agent.adapters.jax.trace.taps import NOTE, TAP, reordered
from debug_agent.adapters.sdk import DTYPES

RECORD, FINISH, PARTITIONED = "debug_agent_record", "debug_agent_finish", "debug_agent_partitioned"


@dataclass(frozen=True)
class Target:
    """How one program's taps are lowered."""

    taps: int
    rows: Rows | None
    """None for the native handler."""
    receiver: HostReceiver = field(compare=False)

    @property
    def has_output(self) -> bool:
        """Whether the program returns its readings, as a hidden output."""
        return self.rows is not None and self.taps > 0

    @property
    def vector_words(self) -> int:
        return gate_vectors.GATES + self.taps

    @property
    def words(self) -> int:
        return self.vector_words + (self.rows.words if self.rows else 0)


@dataclass(frozen=True)
class _Job:
    """What a partition needs to lower a tap. Equal in all processes, so compilation caches hit."""

    index: int | None
    """None for the end of the program."""
    platform: str
    devices: int
    rows: Rows | None
    order: Sequence[int]
    abilities: int
    callback: int | None = None
    reduction: str = ""


def stored_as(aval: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype under which a value is recorded: a random key's are those of its data."""
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        aval = compat.physical_aval(aval)
    return aval.shape, np.dtype(aval.dtype)


def read_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which a value leaves the device: XLA packs sub-byte types, so they widen."""
    if dtype.kind == "b" or jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return np.dtype(np.int8 if jnp.issubdtype(dtype, jnp.integer) else np.float32)


def _on_device(
    job: _Job, places: list[list[int]], send: portable.Send | None, gate_vector: Any, x: Any = None
) -> Any:
    """One device's part of a tap. `places` is from `shards.tile`, or one row for all devices."""
    if job.index is None:
        return _native(FINISH, gate_vector)
    if job.order:
        order, rank = reordered(range(x.ndim), job.order), x.ndim
        columns = [0, *(1 + axis for axis in order), *(1 + rank + axis for axis in order)]
        moved = partial(_on_device, replace(job, order=()), [reordered(p, columns) for p in places])
        if job.rows is not None:  # XLA fuses the transpose into the reductions
            return moved(send, gate_vector, x.transpose(order))
        gate = gate_vector[gate_vectors.GATES + job.index]
        return jax.lax.cond(
            gate != 0, lambda t: moved(send, t, x.transpose(order)), lambda t: t, gate_vector
        )
    if job.reduction == NOTE:
        x = scalars.encode(x)
    elif job.reduction:
        return _reduced(job, job.index, places, send, gate_vector, x)
    index, x = job.index, x.astype(read_as(x.dtype))
    if job.rows is not None:
        tap = job.rows, index, job.abilities, places, job.platform
        return portable.record(*tap, send, gate_vector, x)

    def record(shape: tuple[int, ...], gate_vector: Any) -> Any:
        piece = x if shape == x.shape else jax.lax.slice(x, [0] * x.ndim, shape)
        dtype, flat = DTYPES.get(x.dtype.name, -1), np.array(places, np.uint32).view(np.int32)
        attributes = {"tap": np.int32(index), "dtype": np.int32(dtype), "places": flat.ravel()}
        return _native(RECORD, gate_vector, piece, **attributes)

    shapes = [tuple(place[1 + x.ndim :]) for place in places]
    distinct = sorted(set(shapes))
    if len(distinct) == 1:
        return record(distinct[0], gate_vector)
    choice = jnp.array([distinct.index(shape) for shape in shapes], jnp.int32)
    branches = [partial(record, shape) for shape in distinct]
    return jax.lax.switch(choice[gate_vector[gate_vectors.DEVICE]], branches, gate_vector)


def _reduced(
    job: _Job, index: int, places: list[list[int]], send: Any, gate_vector: Any, x: Any
) -> Any:
    def record(gate_vector: Any) -> Any:
        small = reductions.reduce(job.reduction, places, gate_vector[gate_vectors.DEVICE], x)
        own = reductions.reduced_places(job.reduction, places)
        return _on_device(replace(job, reduction=""), own, send, gate_vector, small)

    if job.rows is not None:
        return record(gate_vector)
    return jax.lax.cond(
        gate_vector[gate_vectors.GATES + index] != 0, record, lambda t: t, gate_vector
    )


def _native(handler: str, gate_vector: Any, *operands: Any, **attributes: Any) -> Any:
    result = jax.ShapeDtypeStruct(gate_vector.shape, gate_vector.dtype)
    call = jax.ffi.ffi_call(handler, result, has_side_effect=True, input_output_aliases={0: 0})
    return call(gate_vector, *operands, **attributes)


def _trace(function: Callable[..., Any], shapes: Sequence[tuple[Sequence[int], Any]]) -> Any:
    with compat.setting(jax.enable_x64, True):
        return compat.trace_isolated(function, [compat.plain_aval(*shape) for shape in shapes])


def _lower(
    ctx: Any,
    *operands: Any,
    target: Target,
    index: int | None = None,
    order: Sequence[int] = (),
    abilities: int = 0,
    reduction: str = "",
) -> Sequence[Any]:
    platform, devices = ctx.module_context.platforms[0], compat.device_count(ctx)
    job = _Job(index, platform, devices, target.rows, order, abilities, reduction=reduction)
    shapes = [stored_as(aval) for aval in ctx.avals_in]
    if compat.is_per_device(ctx):
        shape = shapes[-1][0]
        send = portable.sender(target.receiver.receive_tensor)
        local = partial(_on_device, job, [[0, *[0] * len(shape), *shape]], send)
        return compat.lower_inline(ctx, _trace(local, shapes), operands)
    if target.rows is not None and abilities & gate_vectors.ON_HOST and platform != "tpu":
        job = replace(job, callback=compat.add_callback(ctx, target.receiver.receive_tensor))
    # `jax.custom_partitioning` would put an address here, and so defeat the persistent cache.
    call = compat.custom_call(PARTITIONED, operands, json.dumps(asdict(job)), index is None)
    if jax.config.values["jax_use_shardy_partitioner"]:
        call.attributes["sdy.sharding_rule"] = _unrelated([shape for shape, _ in shapes])
    return list(call.results)


def _unrelated(shapes: Sequence[tuple[int, ...]]) -> Any:
    """A Shardy rule that asks nothing of how the operands are sharded."""
    sizes = [size for shape in shapes for size in shape]
    names = [chr(ord("i") + n) if n < 18 else f"z_{n - 17}" for n in range(len(sizes))]
    unused = iter(names)
    operands = ", ".join(f"[{', '.join(next(unused) for _ in shape)}]" for shape in shapes)
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    return ir.Attribute.parse(f"#sdy.op_sharding_rule<({operands})->([i]) {{{factors}}}, custom>")


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], _shape: Any, _sharding: Any, config: bytes
) -> tuple[bytes, Sequence[Any], Any]:
    """Called by XLA's partitioner. The operands keep their shardings, so no data moves."""
    fields = json.loads(config)
    job = _Job(**fields | {"rows": fields["rows"] and Rows(**fields["rows"])})
    places = tile(shardings[-1], tuple(shapes[-1].dimensions()), job.devices)
    send = None if job.callback is None else portable.sender(job.callback)
    local = [sharding.tile(shape) for sharding, shape in zip(shardings, shapes, strict=True)]
    traced = _trace(
        partial(_on_device, job, places, send), [(s.dimensions(), s.numpy_dtype()) for s in local]
    )
    return compat.lower_alone(traced, job.platform), shardings, shardings[0]


@cache
def register_partitioner() -> None:
    compat.register_partitioner(PARTITIONED, _partition)


def _lower_begin(ctx: Any, gate_vector: Any, *, target: Target) -> Sequence[Any]:
    if target.rows is None:
        return [gate_vector]
    padded = partial(jnp.pad, pad_width=(0, target.rows.words))
    return compat.lower_inline(ctx, compat.trace_isolated(padded, ctx.avals_in), [gate_vector])


def _lower_finish(ctx: Any, gate_vector: Any, *, target: Target) -> Sequence[Any]:
    if target.taps and target.rows is None:
        _lower(ctx, gate_vector, target=target)
    return []


begin_p = Primitive("debug_agent_begin")
begin_p.def_abstract_eval(lambda _, *, target: compat.plain_aval([target.words], jnp.int32))
mlir.register_lowering(begin_p, _lower_begin, cacheable=False)

record_p = Primitive("debug_agent_record")
record_p.def_abstract_eval(lambda gate_vector, x, **_: gate_vector)
mlir.register_lowering(record_p, _lower, cacheable=False)

finish_p = Primitive("debug_agent_finish")
finish_p.multiple_results = True
finish_p.def_effectful_abstract_eval(lambda _, **__: ([], {TAP}))
mlir.register_lowering(finish_p, _lower_finish, cacheable=False)
