"""Every private torch_xla API that we use. tests/adapters/torch_xla/test_compat.py pins each.

The functions are looked up once, so our own calls pass by the stand-ins that `launches` installs.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.core import xla_builder, xla_model

bindings: Any = torch_xla._XLAC

is_runtime_up: Callable[[], bool] = bindings._xla_runtime_is_initialized
"""Asking the runtime anything else would start it, and fix its settings too early."""
default_device: Callable[[], str] = bindings._xla_get_default_device
is_eager: Callable[[], bool] = bindings._get_use_eager_mode
may_execute: Callable[[], bool] = bindings._get_allow_execution
to_host: Callable[[list[Tensor]], list[Tensor]] = bindings._xla_get_cpu_tensors
"""One transfer for all, with the GIL released. It runs no graph for tensors already synced."""
are_pending: Callable[[list[Tensor]], list[bool]] = bindings._check_tensor_need_materialization
is_donated: Callable[[Tensor], bool] = bindings._get_buffer_donation
tensor_id: Callable[[Tensor], int] = bindings._xla_get_tensor_id
graph_hash: Callable[[list[Tensor]], bytes] = bindings._get_graph_hash
hlo_text: Callable[[list[Tensor]], str] = bindings._get_xla_tensors_hlo
sharding_text: Callable[[Tensor], str] = bindings._get_xla_sharding_spec
local_devices: Callable[[], list[str]] = bindings._xla_get_runtime_devices
apply_computation: Callable[[str, list[Tensor], Any], list[Tensor]] = bindings._xla_user_computation
keeps_metadata: Callable[[], bool] = bindings._get_ir_debug
keep_metadata: Callable[[bool], None] = bindings._set_ir_debug
"""While on, new IR nodes note their scope and Python stack, and lowering writes HLO metadata."""
open_scope: Callable[[str], object] = bindings.profiler.scope_pusher
"""The scope lasts until the result is freed, which must happen on the same thread."""
_sync_tensors = bindings._xla_sync_multi


def is_lazy(value: object) -> bool:
    return bool(getattr(value, "is_xla", False))


def compute(tensors: list[Tensor]) -> None:
    """Starts one graph for just these tensors. It gives no input's buffer away."""
    _sync_tensors(tensors, [], False, False)


def wait_for_device(device: str) -> None:
    """With the GIL released, unlike the waits inside the calls that look at a graph."""
    spmd = torch_xla.runtime.is_spmd()
    bindings._xla_wait_device_ops([] if spmd else bindings._xla_real_devices([device]))


def count_pending(device: str) -> int:
    return sum(bindings._check_device_tensor_need_materialization(device))


def has_data(tensor: Tensor) -> bool:
    """Stricter than `not are_pending`: a clone of device data takes a graph to be read."""
    return "XLAData: None" not in bindings._get_xla_tensor_debug_info(tensor)


def node_of(tensor: Tensor) -> str:
    """Equal for tensors that come from one IR node, for as long as that node lives."""
    return str(bindings._unique_id_for_ir_and_data(tensor)).partition(",")[0]


def label(tensor: Tensor, prefix: str, depth: int = 1) -> None:
    """Labels the tensor's IR node, and each of its ancestors that has no label yet.

    The HLO ops of a node without a scope are named `prefix` and the op. Their source is frame
    number `depth` of the node's stack, from the outermost.
    """
    bindings._set_xla_custom_op_name_prefix(tensor, prefix, max(depth, 1))


def current_value(tensor: Tensor) -> Tensor:
    """The tensor under the functional wrapper: later in-place ops leave it as it is.

    Asking anything of the wrapper of an outdated view would trace that view again.
    """
    return torch._from_functional_tensor(tensor) if is_functional(tensor) else tensor


def is_functional(tensor: Tensor) -> bool:
    return bool(torch._is_functional_tensor(tensor))


def uses_functionalization() -> bool:
    return os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", "0") in ("0", "false")


def revive(tensor: Tensor) -> None:
    """Required for a tensor that a weak reference or the collector gave us: C++ may own it."""
    torch._C.TensorBase._fix_weakref(tensor)  # type: ignore[attr-defined]


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def shift_right(value: Any, bits: Any) -> Any:
    """The builder's own `>>` fails: the op is registered under this misspelt name."""
    return xla_builder.mkop("ShifRight", (value.op, bits.op))


def discard_pending_ops() -> None:
    bindings._clear_pending_irs(default_device())


def local_shards(tensor: Tensor) -> list[tuple[Any, Tensor]]:
    """Each local shard's slices, or `...` for a whole replica, with its padded copy on the host."""
    (shards,) = bindings._get_local_shards([tensor])
    (places,) = bindings._get_local_shard_replica_and_indices([tensor])
    return [(place, shard) for (_, place), (shard, _) in zip(places, shards, strict=True)]


def counter(name: str) -> int:
    return bindings._xla_counter_value(name) or 0


def fallback_counts() -> dict[str, int]:
    """By op. An op is counted before its arguments are brought to the host."""
    return {name: counter(name) for name in bindings._get_executed_fallback_ops()}


def run_first_after_sync(closure: Callable[[], None]) -> None:
    """As `add_step_closure`, but ahead of the program's own closures."""
    context = xla_model._get_device_context()
    context.step_closures = [closure, *(getattr(context, "step_closures", None) or ())]


def override_kernel(library: torch.library.Library, op: str, around: Callable[..., Any]) -> None:
    """Has `around(kernel, *arguments)` stand in for an ATen op's XLA kernel."""
    original: Any = torch.library.get_kernel(f"aten::{op}", "XLA")

    def stand_in(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(lambda *a, **k: original.call_boxed(keys, *a, **k), *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        library.impl(
            op, torch.compiler.disable(stand_in), "XLA", with_keyset=True, allow_override=True
        )


def restore_kernels(library: torch.library.Library) -> None:
    library._destroy()


@contextmanager
def exporting_with(interpreter_for: Callable[[Any], type]) -> Iterator[None]:
    """Has torch_xla's export run each decomposed program with an interpreter class of our choice.

    It also undoes the settings that an export leaves behind.
    """
    from torch_xla import stablehlo

    usual, metadata = stablehlo.XLAExportInterpreter, keeps_metadata()
    inlines = bindings._get_xla_all_numbers_special_scalars()
    variable = os.environ.get("XLA_HLO_DEBUG")
    decompose = stablehlo._run_decompositions

    def decompose_and_choose(program: Any) -> Any:
        decomposed = decompose(program)
        stablehlo.XLAExportInterpreter = interpreter_for(decomposed)
        return decomposed

    stablehlo._run_decompositions = decompose_and_choose
    try:
        yield
    finally:
        stablehlo.XLAExportInterpreter, stablehlo._run_decompositions = usual, decompose
        keep_metadata(metadata)
        bindings._set_xla_all_numbers_special_scalars(inlines)
        os.environ.pop("XLA_HLO_DEBUG", None)
        os.environ.update({} if variable is None else {"XLA_HLO_DEBUG": variable})


def bundle_of(program: Any) -> Any:
    return program._bundle
