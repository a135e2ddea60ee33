"""Taps under the openxla backend. XLA cannot call back into Python, so the tensors of open taps
become further outputs of the graph, and the taps are played once it has returned."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from debug_agent.adapters.sdk import Patches
from debug_agent.adapters.torch.compiled import compat, ops
from debug_agent.adapters.torch.compiled.graph_calls import GraphCall

MAX_VARIANTS = 16


class _TapNode(NamedTuple):
    tensors: list[fx.Node]
    marks: list[int]
    positions: list[int] | None
    """None in a forward graph."""

    @classmethod
    def of(cls, node: fx.Node) -> "_TapNode":
        args: Any = node.args[2:]
        forward = node.args[1] is ops.TAP
        return cls(args[0], [args[1]], None) if forward else cls([args[0]], args[1], args[2])

    def is_open(self, graph_call: GraphCall) -> bool:
        needs = graph_call.needs_tensors if self.positions is None else graph_call.needs_gradient
        return any(map(needs, self.marks))


@cache
def install() -> None:
    """Never undone, since a backward graph may be compiled after `detach`."""
    Patches().wrap(*compat.compile_for_xla(), _compile)


def _compile(
    original: Callable[..., Any], module: fx.GraphModule, inputs: Any, boxed: bool = False
) -> Any:
    if not _tap_nodes(module.graph):
        return original(module, inputs, boxed)
    graph = _TappedGraph(module, lambda variant: original(variant, inputs, False))
    return compat.boxed(graph.call) if boxed else graph.call


def _tap_nodes(graph: fx.Graph) -> list[fx.Node]:
    effects = graph.find_nodes(op="call_function", target=compat.with_effects)
    return [node for node in effects if node.args[1] in (ops.TAP, ops.TAP_GRADIENT)]


class _TappedGraph:
    """A forward or backward graph of AOTAutograd, compiled once for each set of open taps."""

    def __init__(self, module: fx.GraphModule, compile_: Callable[[fx.GraphModule], Any]) -> None:
        self._module = module
        self._compile = compile_
        nodes = _tap_nodes(module.graph)
        self._taps = [_TapNode.of(node) for node in nodes]
        # The taps are chained by tokens, which are host tensors and would split XLA's graph.
        self._left_out = {n for tap in nodes for n in (tap, tap.args[0], *tap.users)}
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        self._outputs: Sequence[Any] = module.graph.output_node().args[0]  # type: ignore[assignment]
        self._variants: dict[tuple[fx.Node, ...], Callable[..., Any]] = {}

    def call(self, *inputs: Any) -> list[Any]:
        is_forward = self._taps[0].positions is None
        graph_call = ops.running.graph_call if is_forward else ops.call_in_backward()
        opened = [graph_call is not None and tap.is_open(graph_call) for tap in self._taps]
        wanted = (n for tap, on in zip(self._taps, opened, strict=True) if on for n in tap.tensors)
        known = dict(zip(self._inputs, inputs, strict=True))
        kept = [node for node in self._outputs if isinstance(node, fx.Node)]
        computed = tuple(
            node
            for node in dict.fromkeys(map(_attached, [*kept, *filter(_is_on_xla, wanted)]))
            if node not in known and node not in self._left_out
        )
        if computed:
            results = self._variant(computed)(*(known[n] for n in known if n not in self._left_out))
            results = results if isinstance(results, list | tuple) else [results]
            known.update(zip(computed, results, strict=True))
        if graph_call is not None:
            graph_call.is_realtime = False
            for tap, on in zip(self._taps, opened, strict=True):
                tensors = [_value(node, known) for node in tap.tensors] if on else []
                if tap.positions is None:
                    graph_call.play(tap.marks[0], tensors)
                elif on:
                    graph_call.gradients(tensors[0], tap.marks, tap.positions)
        known.update(dict.fromkeys(self._left_out, compat.new_token()))
        return [
            _value(node, known) if isinstance(node, fx.Node) else node for node in self._outputs
        ]

    def _variant(self, outputs: tuple[fx.Node, ...]) -> Callable[..., Any]:
        if outputs not in self._variants:
            if len(self._variants) >= MAX_VARIANTS:
                del self._variants[next(iter(self._variants))]
            graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
            for node in self._module.graph.nodes:
                if node.op != "output" and node not in self._left_out:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
            graph.output(tuple(copies[node] for node in outputs))
            graph.eliminate_dead_code()
            self._variants[outputs] = self._compile(fx.GraphModule(self._module, graph))
        return self._variants[outputs]


def _attached(node: fx.Node) -> fx.Node:
    """Skips `detach`: torch_xla treats both tensors as the same, and can output only one."""
    while node.target is torch.ops.aten.detach.default:
        (node,) = node.all_input_nodes
    return node


def _is_on_xla(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and value.device.type == "xla"


def _value(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """A node's value. Nodes left out of the XLA graph, such as a noted number, are run here."""
    if node not in known:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda n: _value(n, known))
        known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]
