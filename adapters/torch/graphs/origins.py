"""Where an fx node comes from, according to the metadata that its tracer left."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from debug_agent.adapters.sdk import ROOT, Library
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.graphs.traces import Frame, parse_frames

_LIBRARY = Library("torch", "torch_xla")
_VARIABLE = re.compile(r"^(?:getattr\()*[LG]\['[^']*'\]")
_STEP = re.compile(r"\['([^']*)'\]|, '([^']*)'\)|\[(-?\d+)\]|\.(\w+)")


class Origin(NamedTuple):
    """Each field is empty if the node does not say."""

    module: str
    """The dotted name of the innermost module; `<root>` for the outermost, or for none."""
    module_type: str
    source: str
    """`file:line` of the innermost frame outside PyTorch."""
    function: str
    """The function that the program called, such as `linear`."""
    aten: str
    """The ATen op before decomposition, such as `aten.addmm.default`."""


def origin_of(node: fx.Node) -> Origin:
    frames = user_frames(parse_frames(node.meta.get("stack_trace")))
    source = f"{frames[-1].file}:{frames[-1].line}" if frames else ""
    return Origin(*_module(node), source, _function(node), _aten(node))


def user_frames(frames: list[Frame]) -> list[Frame]:
    return [frame for frame in frames if not _LIBRARY.holds(frame.file)]


def _module(node: fx.Node) -> tuple[str, str]:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    entry = list(stack.values())[-1] if isinstance(stack, Mapping) and stack else None
    if not isinstance(entry, tuple | list) or len(entry) != 2:
        return ROOT, ""
    path, kind = entry
    return _dotted(str(path)) or ROOT, _name(kind).rpartition(".")[2]


def _dotted(path: str) -> str:
    """Dynamo writes a path as Python: `L['self']._modules['h'][0]` is `h.0`."""
    if variable := _VARIABLE.match(path):
        steps = ("".join(step) for step in _STEP.findall(path[variable.end() :]))
        path = ".".join(step for step in steps if step != "_modules")
    return compat.plain_path(path)


def _function(node: fx.Node) -> str:
    stack = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
    if isinstance(stack, list) and stack and isinstance(stack[-1], tuple | list) and stack[-1]:
        return _name(stack[-1][-1])
    called = node.meta.get("torch_fn")
    return str(called[-1]).rpartition(".")[2] if isinstance(called, tuple | list) and called else ""


def _aten(node: fx.Node) -> str:
    op = node.meta.get("original_aten")
    if op is None and hasattr(node.target, "overloadpacket"):
        op = node.target
    return "" if op is None else str(op)


def _name(value: Any) -> str:
    return value if isinstance(value, str) else str(getattr(value, "__name__", value))
