"""Every private JAX API that the adapter uses. tests/adapters/jax/test_compat.py pins them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import jax
import numpy as np
from jax._src import (
    callback,
    core,
    dtypes,
    effects,
    mesh,
    pjit,
    sharding_impls,
    source_info_util,
    xla_bridge,
)
from jax._src.distributed import global_state
from jax._src.interpreters import mlir, partial_eval, pxla
from jax._src.lax.eval_jaxpr import eval_jaxpr_p
from jax._src.named_sharding import UNSPECIFIED
from jax._src.source_info_util import NameStack, Scope, current_name_stack, set_name_stack
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, Primitive
from jaxlib import xla_client

__all__ = [
    "UNSPECIFIED",
    "NameStack",
    "Scope",
    "current_name_stack",
    "set_name_stack",
]

is_eager: Callable[[], bool] = core.trace_state_clean
is_staging: Callable[[], bool] = core.unsafe_am_i_under_a_jit
custom_call: Any = mlir.custom_call
physical_aval: Any = core.physical_aval

TRACE: tuple[Any, str] = (pjit, "_trace_for_jit")
LOWER: tuple[Any, str] = (pxla, "lower_sharding_computation")
"""The two functions that we wrap. Both run only when a cache has missed."""

EVAL_JAXPR_BODY = "call_jaxpr" if core.closed_call_p is eval_jaxpr_p else "jaxpr"

if not all(hasattr(*place) for place in (TRACE, LOWER, (pxla.MeshExecutable, "shard_const_args"))):
    raise ImportError(f"JAX {jax.__version__} traces or lowers in a way that we do not know")


def allow_everywhere(effect: type[Effect]) -> None:
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(effect)


def on_remat(primitive: Primitive, rule: Callable[..., Any]) -> None:
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return live.replace(debug_info=jaxpr.debug_info)  # type: ignore[no-any-return]


def call(closed: ClosedJaxpr, *args: Any) -> Any:
    """Runs a jaxpr as it stands, without tracing it again."""
    return eval_jaxpr_p.bind(*args, **{EVAL_JAXPR_BODY: closed})


def scan_sizes(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many constants a scan has, and how many values it carries."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def one_more_carry(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a scan that change if it carries a further value first."""
    if "num_carry" in params:
        return {"num_carry": params["num_carry"] + 1}
    trees = import_module("jax._src.flattree")
    (consts, carry, xs), (_, ys) = params["ft_in"].unpack(), params["ft_out"].unpack()
    carry = trees.nones(len(carry) + 1)
    return {"ft_in": trees.pack((consts, carry, xs)), "ft_out": trees.pack((carry, ys))}


def varying_axes(aval: Any) -> frozenset[str]:
    return frozenset(aval.manual_axis_type.varying)


def user_lines(traceback: Any) -> Iterator[tuple[str, int]]:
    """File and line of the frames outside JAX and the standard library, innermost first."""
    return ((f.file_name, f.start_line) for f in source_info_util.user_frames(traceback))


def agree(name: str) -> str:
    """The first name that any process offered, through the coordinator's key-value store."""
    client: Any = global_state.client
    try:
        client.key_value_set("debug_agent/run", name)
    except jax.errors.JaxRuntimeError:
        return str(client.blocking_key_value_get("debug_agent/run", 10_000))
    return name


def process() -> tuple[int, int] | None:
    """Our index and the count. Unlike `jax.process_index`, it does not start the backends."""
    if global_state.client is None:
        return None
    return global_state.process_id, global_state.num_processes


# The hidden argument. JAX hands an executable its hoisted constants at every launch, on the fast
# path too, and calls back into Python for one that is given a layout and is no `jax.Array`.


class Argument(np.ndarray[Any, Any]):
    """An int32 vector whose value is chosen as each launch is dispatched."""

    supply: Callable[[Any], jax.Array]
    """Takes the sharding, and returns the array."""


class _Executable(pxla.MeshExecutable):
    __slots__ = ()

    def shard_const_args(self, const_args: Sequence[Any]) -> Any:
        return [*super().shard_const_args(const_args[:-1]), const_args[-1]]


dtypes.register_canonicalize_value_handler(Argument, None)
core.pytype_aval_mappings[Argument] = lambda x: plain_aval(x.shape, x.dtype)
pxla.shard_arg_handlers[Argument] = lambda arguments, shardings, *_: [
    argument.supply(sharding) for argument, sharding in zip(arguments, shardings, strict=True)
]


def keep_argument_open(executable: Any, position: int) -> None:
    """Stops JAX from placing the argument on the devices once and for all."""
    executable.__class__ = _Executable
    layouts = list(executable._dispatch_in_layouts)
    layouts[position] = executable._xla_in_layouts[position]
    executable._dispatch_in_layouts = layouts


def forget_effect(computation: Any, effect: Effect) -> None:
    """An executable that declares an effect is dispatched from Python, which is much slower."""
    known = computation.compile_args["unordered_effects"]
    computation.compile_args["unordered_effects"] = [e for e in known if e is not effect]


def devices_of(sharding: Any) -> Sequence[Any]:
    """In the order in which XLA numbers partitions."""
    return tuple(sharding._device_assignment)


def put_each(aval: Any, sharding: Any, rows: Sequence[Any], devices: Sequence[Any]) -> Any:
    """A nominally replicated array that holds its own row on each local device."""
    with jax.transfer_guard_host_to_device("allow"):
        if sharding.num_devices == 1:
            return pxla.batched_device_put(aval, sharding, rows, devices)
        # Put together, they would all become copies of the first.
        pieces = [
            pxla.batched_device_put(
                aval, jax.sharding.SingleDeviceSharding(device), [row], [device]
            )
            for row, device in zip(rows, devices, strict=True)
        ]
    return pxla.batched_device_put(aval, sharding, pieces, devices)


# Lowering


@contextmanager
def no_mesh() -> Iterator[None]:
    with (
        sharding_impls._internal_use_concrete_mesh(mesh.empty_concrete_mesh),
        mesh.use_abstract_mesh(mesh.empty_abstract_mesh),
    ):
        yield


def plain_aval(shape: Sequence[int], dtype: Any) -> Any:
    with no_mesh():
        return core.ShapedArray(tuple(shape), np.dtype(dtype))


def trace_apart(function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    """Traces our own code for one device, out of reach of the program's mesh and settings."""
    with (
        no_mesh(),
        core.eval_context(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.disable_jit(False),
    ):
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        # Under a name of ours, so that it is neither instrumented nor explained.
        return jax.make_jaxpr(lambda *args: function(*args))(*shapes)


def lower_inline(ctx: Any, closed: ClosedJaxpr, operands: Sequence[Any]) -> Sequence[Any]:
    consts = [mlir.ir_constant(const) for const in closed.consts]
    results, _ = mlir.jaxpr_subcomp(
        ctx.module_context,
        closed.jaxpr,
        ctx.name_stack,
        mlir.TokenSet(),
        consts,
        *operands,
        dim_var_values=(),
        const_lowering={},
        outer_traceback=None,
    )
    return results


def lower_alone(closed: ClosedJaxpr, platform: str) -> bytes:
    module = mlir.build_mlir_module_helper(
        closed,
        name="debug_agent",
        platforms=[platform],
        backend=None,
        axis_context=sharding_impls.ShardingContext(1),
    )
    return mlir.module_to_bytecode(module)


def device_count(ctx: Any) -> int:
    axes: Any = ctx.module_context.axis_context
    return int(axes.mesh.size if hasattr(axes, "manual_axes") else axes.num_devices)


def is_per_device(ctx: Any) -> bool:
    """Whether the code that is being lowered sees one device's data, with no partitioning ahead."""
    axes: Any = ctx.module_context.axis_context
    manual = hasattr(axes, "manual_axes") and set(axes.manual_axes) == set(axes.mesh.axis_names)
    return manual or device_count(ctx) == 1


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """For a custom call whose one result is sharded like its first operand."""
    register = partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=partition,
        infer_sharding_from_operands=lambda _, shardings, *__: shardings[0],
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def is_replicated_subgroup(kind: Any) -> bool:
    return bool(kind == xla_client.OpSharding.Type.REPLICATED)


def add_callback(ctx: Any, function: Callable[..., Any]) -> int:
    """The number by which a partitioned computation can call `function`."""
    ctx.module_context.add_host_callback(function)
    return len(ctx.module_context.host_callbacks) - 1


def lower_callback(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    return callback.emit_python_callback(
        ctx,
        function,
        None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=sharding if device_count(ctx) > 1 else None,
    )[0]


def callback_target(platform: str) -> str:
    return f"xla_ffi_python_{'cpu' if platform == 'cpu' else 'gpu'}_callback"


def replace_top_scope(name: str) -> AbstractContextManager[object]:
    return set_name_stack(current_name_stack()[:-1].extend(name))
