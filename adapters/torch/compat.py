"""Every private PyTorch API that we use. tests/adapters/torch/test_compat.py pins each."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _DisableFuncTorch, _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "TorchDispatchMode"]

global_pre_hooks: dict[int, Callable[..., Any]] = _module._global_forward_pre_hooks
sequence_number = torch._C._autograd._get_sequence_nr
is_transformed = _functorch.is_functorch_wrapped_tensor
_graph_task = torch._C._current_graph_task_id
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks

# TorchScript is being taken out of PyTorch.
ScriptModule: Any = getattr(torch.jit, "ScriptModule", ())
_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)

DYNAMO = "torch._dynamo"
EXPORT = "torch.export._trace"

_COMPILERS = ("torch._dynamo.", "torch._functorch._aot_autograd.")
_WRAPPED_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_jit_tracing() -> bool:
    return _tracing_state() is not None


def running_node_number() -> int | None:
    """The `sequence_number` at which the running backward node was made."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def checkpoint_segment() -> int | None:
    """Tells one running checkpoint from another; None outside. A reentrant one gives 0."""
    if not torch.is_grad_enabled():
        return 0
    hooks = _saved_tensor_hooks(True)
    return None if hooks is None else id(hooks[0])


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides our own ops from autograd, modes and transforms, which may count or replay ops."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        _DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


def untransformed(tensor: Tensor) -> Tensor:
    """The real tensor under `torch.func` transforms; under `vmap`, the whole batch."""
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def hook_gradient(tensor: Tensor, hook: Callable[[Tensor | None], None]) -> None:
    """`register_hook` on a tensor that is no leaf, less the handle, which is most of its cost."""
    if type(tensor) is not Tensor or tensor._backward_hooks is not None:
        tensor.register_hook(hook)
        return
    tensor._backward_hooks = OrderedDict({-1: hook})  # handles count from 0
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]


def change_detector(tensor: Tensor) -> Callable[[], bool]:
    """Tells later whether `tensor` was written to, without keeping its memory alive."""
    # Not `unobserved`: this runs for the output of every Linear, with cold caches.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), _DisableFuncTorch():
        twin = tensor.detach()  # shares the version counter, which setting `data` leaves in place
        twin.data = tensor.new_empty(0)
    version = twin._version
    return lambda: twin._version != version


def version_of(tensor: Tensor) -> int:
    """Rises with every write in place, except to an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside DDP, FSDP, `torch.compile` and checkpoint wrappers."""
    while True:
        inner = module._modules
        parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        name = "module" if parallel else next((n for n in _WRAPPED_NAMES if n in inner), None)
        if name is None or (wrapped := inner[name]) is None:
            return module
        module = wrapped


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Each dictionary in which a forward hook leaves its id."""
    return [
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_with_kwargs,
        module._forward_hooks_always_called,
    ]


def kwargs_of_running_call() -> dict[str, Any]:
    """For a global pre-hook, which is not given the keyword arguments."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(_module):
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals.get("kwargs", {}))


def op_name(op: Any) -> str:
    """`aten.mm` for any overload of it."""
    return str(op._schema.name).replace("::", ".")


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """Unlike `get_scale`, it does not wait for the device."""
    return scaler._get_scale_async()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def plain_path(path: str) -> str:
    """A parameter's path without the segments that wrappers add."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPED_NAMES)


def exporter() -> tuple[object, str]:
    """The function that every `torch.export.export` calls, once `EXPORT` is imported."""
    return sys.modules[EXPORT], "_export"


def frame_converter() -> tuple[object, str]:
    """The method to which Dynamo passes each frame that it has no graph for."""
    return sys.modules[f"{DYNAMO}.convert_frame"].CatchErrorsWrapper, "__call__"


def has_compiled() -> bool:
    return bool(sys.modules[f"{DYNAMO}.convert_frame"].output_codes.seen)


def leave_to_python(*, with_callees: bool) -> Any:
    """The answer of `frame_converter` by which Dynamo never compiles a function."""
    types = sys.modules[f"{DYNAMO}.types"]
    skip = types.FrameAction.SKIP
    strategy = types.FrameExecStrategy(skip, skip if with_callees else types.FrameAction.DEFAULT)
    return types.ConvertFrameReturn(frame_exec_strategy=strategy)


def runs_optimizer_hooks(code: CodeType) -> bool:
    return code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"


def is_compilers_own(module: nn.Module) -> bool:
    """Whether a module that is being called is a graph that a backend of torch.compile made."""
    frame: FrameType | None = sys._getframe(1) if isinstance(module, torch.fx.GraphModule) else None
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_COMPILERS):
        frame = frame.f_back
    return frame is not None
