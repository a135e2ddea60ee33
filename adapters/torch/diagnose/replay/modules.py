"""Runs a module's call again on copies, op by op, forward and then backward."""

import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.model_calls import Call
from debug_agent.adapters.torch.diagnose.replay.copies import Copier
from debug_agent.adapters.torch.diagnose.replay.origins import Origin, Origins, Refused
from debug_agent.adapters.torch.measure import tensors
from debug_agent.diagnosis.nonfinite.replay import Replay


def replay_call(
    call: Call, phase: str, hold_bytes: int, site_of: Callable[[nn.Module], sdk.Site | None]
) -> Replay:
    """`phase` is that in which the program met the fault."""
    if not call.is_intact:
        return Replay("not run", "the program changed the model's input in place")
    try:
        origin, originals = _run(call, phase, hold_bytes)
    except Exception as error:
        if sdk.is_from_signal_handler(error):
            raise
        failure = f"the copy raised {type(error).__name__}: {str(error)[:200]}"
        return Replay("not run", str(error) if isinstance(error, Refused) else failure)
    was_compiled = any(map(compat.is_compiled, call.module.modules()))
    if origin is None:
        return Replay("gone", phase=phase, was_compiled=was_compiled)
    around = (site_of(originals[id(inner.module)]) for inner in reversed(origin.place.calls))
    site = next(filter(None, around), None)
    return Replay(
        "repeats",
        op=origin.place.op,
        phase=origin.phase,
        site=site.name if site else "",
        frames=origin.place.frames,
        operands=origin.operands,
        was_given=origin.was_given,
        was_compiled=was_compiled,
        higher_precision=_in_higher_precision(call, origin, hold_bytes),
    )


def _in_higher_precision(call: Call, origin: Origin, hold_bytes: int) -> Any:
    """Tries the largest module around the op that fits, since precision may be lost early on."""
    dtypes = {call.autocast, *(weight.dtype for weight in call.module.parameters())}
    dtype = torch.float32 if dtypes & {torch.float16, torch.bfloat16} else torch.float64
    # Only the whole call's gradients are known.
    inner = origin.place.calls[1:] if origin.phase == "forward" else ()
    for scope in () if origin.was_given else (call, *inner):
        try:
            if scope.is_intact:
                return "repeats" if _run(scope, origin.phase, hold_bytes, dtype)[0] else "gone"
        except Exception as error:  # it does not fit, or insists on its own dtypes
            if sdk.is_from_signal_handler(error):
                raise
    return ""


def _run(
    call: Call, phase: str, hold_bytes: int, dtype: torch.dtype | None = None
) -> tuple[Origin | None, dict[int, nn.Module]]:
    """The origin of the bad results, and each module's original by the id of its copy."""
    mode, room = Origins(sys._getframe()), hold_bytes
    weights = list(call.module.parameters())
    are_plain = all(type(w) is nn.Parameter and tensors.can_copy(w) for w in weights)
    if not are_plain or any(map(compat.is_partitioned, weights)):
        raise Refused("the model's weights are sharded, or are not plain tensors")
    # Weights that do not fit are shared with the program, and `mode` refuses to write to them.
    shares = dtype is None and 2 * sum(weight.nbytes for weight in weights) > hold_bytes

    def copy_tensor(tensor: Tensor) -> Tensor:
        nonlocal room
        result, is_weight = tensor.detach(), isinstance(tensor, nn.Parameter)
        if not (is_weight and shares):
            wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            if (room := room - tensor.numel() * wanted.itemsize) < 0:
                raise Refused("the copies would pass hold_bytes; raise it")
            result = mode.allow_writes(result.to(wanted, copy=True))
        if is_weight:
            return nn.Parameter(result, tensor.requires_grad)
        return result.requires_grad_(tensor.requires_grad)

    with torch.inference_mode(False), _as_it_was(call, autocast=dtype is None):
        copier = Copier(copy_tensor)
        module, args, kwargs = copier((call.module, call.args, call.kwargs))
        leaves = [x for _, x in sdk.leaves((args, kwargs), Tensor) if x.requires_grad]
        # The module may write to its input, which a leaf does not allow.
        args, kwargs = compat.map_tensors(
            lambda x: mode.allow_writes(x.clone()) if x.requires_grad else x, (args, kwargs)
        )
        for copy, _ in copier.pairs:
            _follow_calls(copy, mode)
        with mode:
            outputs = dict(sdk.leaves(module(*args, **kwargs), Tensor))
        results = list(outputs.values())
        if phase == "backward":
            leaves += [weight for weight in module.parameters() if weight.requires_grad]
            results = _gradients(call, outputs, leaves, mode)
    origin = mode.first([x for x in results if tensors.can_copy(x)])
    return origin, {id(copy): original for copy, original in copier.pairs}


def _gradients(
    call: Call, outputs: dict[str, Tensor], leaves: list[Tensor], mode: Origins
) -> list[Tensor]:
    if not (paths := [path for path in call.gradients if path in outputs]):
        raise Refused("the gradient that reached the model was not kept; raise hold_bytes")
    given = [mode.allow_writes(call.gradients[p].to(outputs[p].dtype, copy=True)) for p in paths]
    with torch.autocast("cpu", enabled=False), mode:
        found = torch.autograd.grad([outputs[p] for p in paths], leaves, given, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def _follow_calls(module: nn.Module, mode: Origins) -> None:
    def enter(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with compat.undispatched():
            mode.calls.append(Call(module, args, kwargs))

    def leave(*_: object) -> None:
        mode.calls.pop()

    module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
    module.register_forward_hook(leave, always_call=True)


@sdk.contextmanager
def _as_it_was(call: Call, autocast: bool) -> Iterator[None]:
    """Restores the state in which the call was made, and afterwards the program's own."""
    with compat.grad_mode(call.has_grad), ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.set_rng_state(call.rng[0])
        random.setstate(call.rng[1])
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        is_on = autocast and call.autocast is not None
        stack.enter_context(torch.autocast("cpu", call.autocast, is_on, cache_enabled=False))
        if compat.DYNAMO in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
