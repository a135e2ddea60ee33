"""Finds a NaN's op in the code between the model and `backward`, such as a plain loss function.

Unlike a module, that code cannot be called again. But its autograd nodes say which ops ran, and
hold their operands. So forward ops are run again one by one, and backward ops are watched live.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.peeks import Peek, Peeks
from debug_agent.adapters.torch.diagnose.replay.lines import Lines
from debug_agent.adapters.torch.diagnose.replay.values import describe, is_bad, summary_of
from debug_agent.adapters.torch.training.operands import Operands
from debug_agent.diagnosis.nonfinite.replay import Replay

MAX_NODES = 256
MAX_CALLS = 32

_KEEP_GRADIENTS_FINITE = re.compile(
    "(NllLoss|LogSoftmax|Softmax|Index|Gather|Where|Clamp|Relu|Sigmoid|Tanh|Masked|Abs|Neg|Add|Sub"
    "|Rsub|Sum|Mean|View|UnsafeView|Reshape|Select|Slice|Squeeze|Unsqueeze|T|Transpose|Permute"
    r"|Expand|Clone|Cat|Stack|MseLoss)(2D)?Backward\d*"
)
"""Nodes that make no NaN or inf. Their results, often as large as the logits, need not be read."""


class LossCode:
    def __init__(self, guard: sdk.Guard, peeks: Peeks, operands: Operands) -> None:
        self._guard = guard
        self._peeks = peeks
        self._operands = operands
        self._lines = Lines(guard)
        self._models: list[range] = []
        """The numbers of the autograd nodes that each call of a model has made."""
        self._first_node = 0
        self._handles: list[Any] = []

    def model_entered(self) -> None:
        self._lines.stop()
        self._first_node = compat.sequence_number()

    def model_left(self) -> None:
        if nodes := range(self._first_node, compat.sequence_number()):
            self._models[:] = [*self._models[-MAX_CALLS:], nodes]
            self._lines.start()

    def before_backward(self, loss: Tensor, watched: "Watched") -> None:
        nodes = self._nodes(loss)
        pairs = list(zip(nodes, self._lines.of(nodes), strict=True))
        if self._peeks.is_immediate(loss) and is_bad(summary_of(loss)):
            with compat.unobserved():
                runs = (_run_forward(node, self._operands.of(node), at) for node, at in pairs)
                watched.forward = next(filter(None, runs), None)
        for node, frames in pairs:
            if not _KEEP_GRADIENTS_FINITE.fullmatch(type(node).__name__):
                hook = partial(self._watch, watched, _op_name(type(node).__name__), frames)
                self._handles.append(node.register_hook(hook))

    def after_backward(self) -> None:
        self.stop()
        while self._handles:
            self._handles.pop().remove()

    def stop(self) -> None:
        self._lines.stop()

    def _nodes(self, loss: Tensor) -> list[Any]:
        """The loss's autograd nodes outside any model, oldest first. Empty if no model has run."""
        found: dict[Any, int] = {}
        waiting, start = [loss.grad_fn], self._models[0].start if self._models else None
        while waiting and start is not None and len(found) < MAX_NODES:
            node = waiting.pop()
            if node is None or node in found or hasattr(node, "variable"):  # "variable": a leaf
                continue
            number = compat.node_number(node)
            if number >= start and not any(number in nodes for nodes in reversed(self._models)):
                found[node] = number
                waiting += (earlier for earlier, _ in node.next_functions)
        return sorted(found, key=found.__getitem__)

    def _watch(
        self, watched: "Watched", op: str, frames: list[str], made: Any, _given: Any
    ) -> None:
        with self._guard:
            peeks = [self._peeks(gradient) for gradient in made if gradient is not None]
            watched.backward.append((op, frames, peeks))


class Watched:
    """What one step's losses have shown."""

    def __init__(self) -> None:
        self.forward: Replay | None = None
        self.backward: list[tuple[str, list[str], list[Peek]]] = []

    def culprit(self) -> Replay | None:
        return self.forward or next(self._bad_gradients(), None)

    def _bad_gradients(self) -> Iterator[Replay]:
        for op, frames, peeks in self.backward:
            if any(peek.summary and is_bad(peek.summary) for peek in peeks):
                yield Replay("repeats", op=op, phase="backward", part="loss", frames=frames)


@cache
def _op_name(node_name: str) -> str:
    """`aten.log_softmax` for `LogSoftmaxBackward0`. A custom Function keeps its class's name."""
    plain = re.sub(r"Backward\d*$", "", node_name)
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", plain).lower()
    return f"aten.{words}" if hasattr(torch.ops.aten, words) else plain


def _run_forward(node: Any, saved: dict[str, Any] | None, frames: list[str]) -> Replay | None:
    """None unless the node's op makes a NaN or inf, or was given one that no node has made."""
    if saved is None:
        return None
    name = _op_name(type(node).__name__)
    operands = [x for key, x in saved.items() if isinstance(x, Tensor) and key != "result"]
    found = Replay("repeats", "", name, "forward", "loss", frames=frames)
    found = found._replace(operands=describe(operands))
    if bad := [x for x in operands if is_bad(summary_of(x))]:
        # Some op that keeps no operands, or data such as a label, has brought it in.
        is_data = not any(x.requires_grad for x in bad)
        return found._replace(was_given=True) if is_data or summary_of(bad[0]).nan else None
    result = saved["result"] if "result" in saved else _call(name, saved)
    results = [x for _, x in sdk.leaves(result, Tensor)]
    return found if any(is_bad(summary_of(x)) for x in results) else None


def _call(name: str, saved: dict[str, Any]) -> object:
    """Ones stand for an operand that the node has not kept, such as a numerator."""
    packet = getattr(torch.ops.aten, name.removeprefix("aten."), None)
    for overload in [getattr(packet, key) for key in packet.overloads()] if packet else ():
        if (arguments := _arguments(compat.arguments_of(overload), saved)) is not None:
            try:
                return overload(**arguments)
            except (RuntimeError, TypeError, IndexError) as error:
                if sdk.is_from_signal_handler(error):
                    raise
    return None


def _arguments(declared: Sequence[Any], saved: dict[str, Any]) -> dict[str, Any] | None:
    arguments = {}
    for argument in declared:
        name, is_tensor = argument.name, str(argument.type) == "Tensor"
        if argument.alias_info is not None:
            return None
        if saved.get(name) is not None:
            arguments[name] = saved[name]
        elif is_tensor:
            arguments[name] = torch.ones(saved.get(f"{name}_sym_sizes", ()))
        elif not argument.has_default_value():
            arguments[name] = None
    return arguments
