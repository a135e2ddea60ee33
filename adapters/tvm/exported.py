"""Recovers the module calls of an exported program, under the names that eager PyTorch gives."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from tvm import relax

from debug_agent.adapters.sdk import ROOT, leaves
from debug_agent.adapters.torch.compat import plain_path
from debug_agent.adapters.torch.graphs.origins import origin_of, user_frames
from debug_agent.adapters.torch.graphs.traces import parse_frames
from debug_agent.adapters.tvm.editing import Values
from debug_agent.adapters.tvm.imported import ImportedCall
from debug_agent.adapters.tvm.specs import SiteSpec

Nodes = Iterable[tuple[str, fx.Node]]


def trace_program(program: ExportedProgram, values: Mapping[fx.Node, Any]) -> ImportedCall:
    """`values` holds what each node became in Relax."""
    return _Tracer(program, values).root()


class _Tracer:
    def __init__(self, program: ExportedProgram, values: Mapping[fx.Node, Any]) -> None:
        self._program = program
        self._values = values
        self._nodes = {node.name: node for node in program.graph.nodes}
        self._signatures = {entry.fqn: entry.signature for entry in program.module_call_graph}
        self._given = set(program.graph_signature.user_inputs)
        self._returned = set(program.graph_signature.user_outputs)
        self._calls: Counter[str] = Counter()

    def root(self) -> ImportedCall:
        nodes = [node for node in self._nodes.values() if node.op == "call_function"]
        located = next((node for node in nodes if _stack(node)), None)
        kind, source = "Module", ""
        if located is not None:
            frames = user_frames(parse_frames(located.meta.get("stack_trace")))
            kind = _type_name(_stack(located)[0][2])
            source = f"{frames[0].file}:{frames[0].line}" if frames else ""
        site = SiteSpec(ROOT, kind, source)
        signature, layout = self._program.graph_signature, self._program.call_spec
        inputs = self._arguments(layout.in_spec, signature.user_inputs)
        outputs = leaves(self._nested(layout.out_spec, signature.user_outputs), fx.Node)
        inside = self._inside(site, nodes, 1)
        return ImportedCall(site, self._lowered(inputs), self._lowered(outputs), inside)

    def _inside(
        self, site: SiteSpec, nodes: Sequence[fx.Node], depth: int
    ) -> tuple[ImportedCall, ...]:
        calls: list[ImportedCall] = []
        ordinals: Counter[str] = Counter()
        for entries, group in groupby(nodes, lambda node: _stack(node)[depth : depth + 1]):
            if entries:
                calls.append(self._module(entries[0], list(group), depth))
                continue
            for node in group:
                if op := str(getattr(node.target, "overloadpacket", "")):
                    calls += self._op(site, node, op, ordinals[op])
                    ordinals[op] += 1
        return tuple(calls)

    def _module(
        self, entry: tuple[str, str, str], nodes: list[fx.Node], depth: int
    ) -> ImportedCall:
        _, path, kind = entry
        site = SiteSpec(plain_path(path) or ROOT, _type_name(kind), _call_line(nodes[0], depth))
        call = self._calls[path]
        self._calls[path] += 1
        inputs: Nodes
        outputs: Nodes
        if signature := self._signatures.get(f"{path}@{call}" if call else path):
            inputs = self._arguments(signature.in_spec, [a.name for a in signature.inputs])
            returned = self._nested(signature.out_spec, [a.name for a in signature.outputs])
            outputs = leaves(returned, fx.Node)
        else:
            inputs, outputs = self._crossing(nodes)
        inside = self._inside(site, nodes, depth + 1)
        return ImportedCall(site, self._lowered(inputs), self._lowered(outputs), inside)

    def _crossing(self, nodes: list[fx.Node]) -> tuple[Nodes, Nodes]:
        """The tensors that enter and leave a module, whose signature the graph does not have."""
        own = set(nodes)
        entering = dict.fromkeys(
            source
            for node in nodes
            for source in node.all_input_nodes
            if source not in own and (source.op == "call_function" or source.name in self._given)
        )
        leaving = [
            node
            for node in nodes
            if node.name in self._returned
            or any(user not in own and user.op != "output" and user.users for user in node.users)
        ]
        return _numbered(entering, "0"), _numbered(leaving, "")

    def _op(self, enclosing: SiteSpec, node: fx.Node, op: str, ordinal: int) -> list[ImportedCall]:
        picks = [(str(u.args[1]), u) for u in node.users if u.target is operator.getitem]
        outputs = [(path, n) for path, n in picks or [("", node)] if _is_tensor(n)]
        inputs = leaves(dict(enumerate(node.args)) | dict(node.kwargs), fx.Node)
        site = enclosing._replace(op=op, ordinal=ordinal, op_source=origin_of(node).source)
        frames = tuple((f.file, f.line) for f in parse_frames(node.meta.get("stack_trace")))
        call = ImportedCall(site, self._lowered(inputs), self._lowered(outputs), frames=frames)
        return [call] if outputs else []

    def _arguments(self, layout: Any, names: Iterable[object]) -> Nodes:
        args, kwargs = self._nested(layout, names)
        return leaves(dict(enumerate(args)) | kwargs, fx.Node)

    def _nested(self, layout: Any, names: Iterable[object]) -> Any:
        return layout.unflatten([self._nodes.get(str(name)) for name in names])

    def _lowered(self, nodes: Nodes) -> Values:
        """The nodes' Relax variables. Skips weights that became constants, so they can be freed."""
        found = ((path, self._values.get(node)) for path, node in nodes if _is_tensor(node))
        return [(path, value) for path, value in found if isinstance(value, relax.Var)]


def _stack(node: fx.Node) -> list[tuple[str, str, str]]:
    """Key, path and type of each running module, outermost first. A second call has a new key."""
    stack = node.meta.get("nn_module_stack") or {}
    return [(key, str(path), str(kind)) for key, (path, kind) in stack.items()]


def _type_name(qualified: str) -> str:
    return qualified.rpartition(".")[2]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _numbered(nodes: Iterable[fx.Node], alone: str) -> Nodes:
    """Several tensors get the paths `#0`, `#1`: their order is unknown, unlike a tuple's."""
    tensors = [node for node in nodes if _is_tensor(node)]
    return [(alone if len(tensors) == 1 else f"#{i}", node) for i, node in enumerate(tensors)]


def _call_line(node: fx.Node, depth: int) -> str:
    """The user's line that calls the module at `depth` of the node's stack."""
    frames = parse_frames(node.meta.get("stack_trace"))
    forwards = [index for index, frame in enumerate(frames) if frame.function == "forward"]
    callers = user_frames(frames[: forwards[depth]] if depth < len(forwards) else frames)
    return f"{callers[-1].file}:{callers[-1].line}" if callers else ""
