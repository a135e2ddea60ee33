"""An fx graph as text: a line for each node, then a count for each op."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, fx

from debug_agent.adapters.sdk import ListingOptions
from debug_agent.adapters.torch.graphs.origins import origin_of, user_frames
from debug_agent.adapters.torch.graphs.traces import Frame, parse_frames

MAX_ARGUMENT_CHARS = 200

UNLISTED = "debug_agent_tap"
"""The `node.meta` key that marks our own taps, which listings leave out."""

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_CALLS = ("call_function", "call_method", "call_module")


def graph_module_of(program: object) -> fx.GraphModule:
    module = program.graph_module if isinstance(program, torch.export.ExportedProgram) else program
    if not isinstance(module, fx.GraphModule):
        raise TypeError(
            f"a {type(program).__name__} has no fx graph; pass an fx.GraphModule or an "
            "ExportedProgram, such as torch.export.export(model, arguments)"
        )
    return module


def list_graph(module: fx.GraphModule, options: ListingOptions) -> str:
    lines = [options.msg] if options.msg else []
    counts: Counter[str] = Counter()
    for name, graph in _graphs(module):
        lines.append(f"graph {name}:" if name else "graph:")
        for node in _nodes(graph):
            spec = _spec_of(node) if options.show_spec else ""
            lines.append(f"  {_statement(node)}{spec and f'  # {spec}'}")
            if options.show_src:
                lines += (f"      {line}" for line in _sources(node, options))
            if node.op in _CALLS:
                counts[_op(node)] += 1
    lines.append(f"ops: {counts.total()}")
    lines += (f"  {count:6}  {op}" for op, count in counts.most_common())
    return "\n".join(lines) + "\n"


def graph_hash(module: fx.GraphModule) -> str:
    """The same, in any process, for graphs with the same nodes, dtypes and shapes."""
    digest = hashlib.sha256()
    for _, graph in _graphs(module):
        for node in _nodes(graph):
            digest.update(f"{_statement(node)} {_spec_of(node)}\n".encode(errors="replace"))
    return digest.hexdigest()[:16]


def _graphs(module: fx.GraphModule) -> Iterator[tuple[str, fx.Graph]]:
    """The graph, and the bodies of its conditions, loops and checkpoints."""
    for name, inner in module.named_modules():
        if isinstance(inner, fx.GraphModule):
            yield name, inner.graph


def _nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if UNLISTED not in node.meta)


def _statement(node: fx.Node) -> str:
    if node.op == "placeholder":
        return f"%{node.name} = input {node.target}"
    if node.op == "get_attr":
        return f"%{node.name} = attribute {node.target}"
    arguments = [*map(_argument, node.args)]
    arguments += (f"{key}={_argument(value)}" for key, value in node.kwargs.items())
    if node.op == "output":
        return f"return {', '.join(arguments)}"
    target = f"self.{node.target}" if node.op == "call_module" else _op(node)
    return f"%{node.name} = {target}({', '.join(arguments)})"


def _op(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, str):
        if node.op == "call_module" and node.graph.owning_module is not None:
            return type(node.graph.owning_module.get_submodule(target)).__name__
        return f"Tensor.{target}"
    if hasattr(target, "overloadpacket") or hasattr(target, "overloads"):
        return str(target)
    package = str(getattr(target, "__module__", None) or "").lstrip("_")
    name = str(getattr(target, "__name__", type(target).__name__))
    return f"{package}.{name}" if package else name


def _argument(value: Any) -> str:
    if isinstance(value, fx.Node):
        return f"%{value.name}"
    if isinstance(value, tuple | list):
        inner = ", ".join(map(_argument, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(v)}" for key, v in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice{_argument((value.start, value.stop, value.step))}"
    if isinstance(value, Tensor):  # printing its values would wait for its device
        return _spec(value)
    text = _ADDRESS.sub("", repr(value)).replace("\n", " ")
    return text if len(text) <= MAX_ARGUMENT_CHARS else text[:MAX_ARGUMENT_CHARS] + "..."


def _spec_of(node: fx.Node) -> str:
    values = (node.meta.get(key) for key in ("val", "example_value", "tensor_meta", "spec"))
    value = next((value for value in values if value is not None), None)
    return "" if value is None or node.op == "output" else _spec(value)


def _spec(value: Any) -> str:
    if hasattr(value, "dtype") and not getattr(value, "is_nested", False):
        sizes = ", ".join(map(str, getattr(value, "shape", ())))
        return f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spec, value))})"
    return "None" if value is None else type(value).__name__


def _sources(node: fx.Node, options: ListingOptions) -> list[str]:
    frames = parse_frames(node.meta.get("stack_trace"))
    if options.path_filter:
        frames = [frame for frame in frames if re.search(options.path_filter, frame.file)]
    if not options.show_all_frames:
        frames = (user_frames(frames) or frames)[-1:]
    lines = [_frame(frame, options.show_full_path) for frame in frames]
    origin = origin_of(node)
    return [f"in {origin.module} ({origin.module_type})", *lines] if origin.module_type else lines


def _frame(frame: Frame, full_path: bool) -> str:
    where = f"{frame.file if full_path else PurePath(frame.file).name}:{frame.line}"
    return where + (frame.function and f" in {frame.function}") + (frame.code and f": {frame.code}")
