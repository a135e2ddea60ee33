"""Tells from what one autograd node has saved whether its forward op made a NaN or inf."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.replay.values import describe, has_nan, is_bad
from debug_agent.adapters.torch.measure import tensors

_HARMLESS = re.compile(r"aten\.(b?mm|addmm|mean|.*_loss|nll_loss2d|binary_cross_entropy.*|kl_div)")
"""Beside pointwise ops, those that may run again: they draw no random number, and write nothing."""
_ONLY_PASS_IT_ON = re.compile(r"aten\.(log_softmax|softmax|sigmoid|tanh|relu)")
"""These keep only their result, which is finite whenever their operand is."""


class Verdict(NamedTuple):
    """With neither `is_bad` nor `is_finite`, the result is unknown."""

    is_bad: bool = False
    is_finite: bool = False
    operands: str = ""
    was_given: bool = False
    """Whether an operand that needs no gradient, such as a label, was already not finite."""
    was_inherited: bool = False
    """Whether an operand that an earlier op has computed already held NaN."""


@cache
def op_name(node_name: str) -> str:
    """`aten.log_softmax` for `LogSoftmaxBackward0`. A custom Function keeps its class's name."""
    plain = re.sub(r"Backward\d*$", "", node_name)
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", plain).lower()
    return f"aten.{words}" if hasattr(torch.ops.aten, words) else plain


def judge_node(node: Any, saved: dict[str, Any] | None) -> Verdict:
    if not saved:
        return Verdict()
    saved = {k: x for k, x in saved.items() if not isinstance(x, Tensor) or tensors.can_copy(x)}
    operands = [x for k, x in saved.items() if isinstance(x, Tensor) and not k.startswith("result")]
    result, is_exact = saved.get("result"), True
    if result is None:
        result, is_exact = _run_again(op_name(type(node).__name__), saved)
    results = [x for _, x in sdk.leaves(result, Tensor)]
    made_bad = any(map(is_bad, results))
    if results and is_exact and not made_bad:
        return Verdict(is_finite=True)
    bad = list(filter(is_bad, operands))
    is_computed = [x.requires_grad for x in bad if has_nan(x)]
    # An inf that an op only passes on may be a mask.
    passes_inf_on = any(x.requires_grad for x in bad) and not any(map(has_nan, results))
    if not is_computed and (passes_inf_on or not made_bad):
        return Verdict()
    was_given = bool(bad) and not any(x.requires_grad for x in bad)
    was_inherited = any(is_computed) or bool(
        _ONLY_PASS_IT_ON.fullmatch(op_name(type(node).__name__))
    )
    return Verdict(True, False, describe(operands), was_given, was_inherited)


def _run_again(name: str, saved: dict[str, Any]) -> tuple[object, bool]:
    """The result, and whether the node had kept all operands."""
    packet = getattr(torch.ops.aten, name.removeprefix("aten."), None)
    for overload in [getattr(packet, key) for key in packet.overloads()] if packet else ():
        is_pointwise = torch.Tag.pointwise in overload.tags
        is_random = torch.Tag.nondeterministic_seeded in overload.tags
        if is_random or not (is_pointwise or _HARMLESS.fullmatch(name)):
            continue
        if (arguments := _arguments(compat.arguments_of(overload), saved)) is not None:
            try:
                return overload(**arguments), arguments.keys() <= saved.keys() and all(
                    saved[key] is value for key, value in arguments.items()
                )
            except (RuntimeError, TypeError, IndexError) as error:
                if sdk.is_from_signal_handler(error):
                    raise
    return None, False


def _arguments(declared: Sequence[Any], saved: dict[str, Any]) -> dict[str, Any] | None:
    """Ones stand for an operand that the node has not kept, such as a numerator."""
    devices = [x.device for x in saved.values() if isinstance(x, Tensor) and not x.is_cpu]
    arguments = {}
    for argument in declared:
        name, is_tensor = argument.name, str(argument.type) == "Tensor"
        if argument.alias_info is not None:
            return None
        if saved.get(name) is not None:
            arguments[name] = saved[name]
        elif is_tensor:
            shape = saved.get(f"{name}_sym_sizes", ())
            arguments[name] = torch.ones(shape, device=devices[0] if devices else "cpu")
        elif not argument.has_default_value():
            arguments[name] = None
    return arguments
