"""Hands a marked graph to its backend, and wraps the result so that each call is a `GraphCall`."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import fx

from debug_agent.adapters.torch.compiled import compat, ops
from debug_agent.adapters.torch.compiled.graph_calls import GraphCall
from debug_agent.adapters.torch.compiled.marks import GraphLayout
from debug_agent.adapters.torch.compiled.tracing import GraphTrace, has_ops

Compiled = Callable[..., Any]


def compile_marked(
    trace: GraphTrace,
    module: fx.GraphModule,
    backend: Callable[[], Compiled],
    report: Callable[..., None],
) -> Compiled:
    layout = trace.layout
    _erase(module, [node for mark, node in trace.nodes.items() if not mark.tapped])
    inputs = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for mark, position, node in trace.inputs:
        mark.inputs[position] = inputs[node]
    if trace.nodes and not has_ops(module.graph):
        compiled: Compiled = module.forward  # without our taps, Dynamo would have compiled nothing
    else:
        compiled = _compile(trace, module, backend, report)
    layout.finish()
    return _with_graph_call(layout, compiled) if layout.marks or layout.sites else compiled


def _compile(
    trace: GraphTrace,
    module: fx.GraphModule,
    backend: Callable[[], Compiled],
    report: Callable[..., None],
) -> Compiled:
    try:
        return backend()
    except compat.BACKEND_FAILURES as error:
        if not any(mark.tapped for mark in trace.layout.marks):
            raise
        reason = _disarm(trace, module, error)
    compiled = backend()  # outside `except`, so that the user's own error is not chained to ours
    report(reason, key="compiled without taps")
    return compiled


def _disarm(trace: GraphTrace, module: fx.GraphModule, error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    reason = f"the backend failed on a graph with taps, so it was compiled without: {cause!r:.300}"
    _erase(module, [node for inner in _graphs(module) for node in _taps(inner)])
    layout = trace.layout
    layout.marks = [mark for mark in layout.marks if mark.kind == "model" or not mark.site]
    layout.marks = [mark for mark in layout.marks if not mark.tapped]
    for traced in layout.sites:
        traced.armed, traced.skip_reason = False, reason
    return reason


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]


def _taps(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="call_function", target=ops.tap))


def _erase(module: fx.GraphModule, nodes: list[fx.Node]) -> None:
    changed = {node.graph for node in nodes}
    for node in nodes:
        node.graph.erase_node(node)
    for inner in _graphs(module):
        if inner.graph in changed:
            inner.recompile()


def _with_graph_call(layout: GraphLayout, compiled: Compiled) -> Compiled:
    def call(*inputs: Any) -> Any:
        graph_call, graph_calls = None, ops.current_graph_calls()
        if graph_calls is not None and (code := layout.code()) is not None:
            with graph_calls.guard:
                graph_calls.steps.wake()
                frame = _caller(code)
                graph_call = GraphCall(
                    graph_calls, layout, compat.frame_scope(frame.f_locals, frame.f_globals)
                )
                del frame
                graph_call.begin(inputs)
        outer, ops.running.graph_call, completed = ops.running.graph_call, graph_call, False
        try:
            result = compiled(*inputs)
            completed = True
            return result
        finally:
            ops.running.graph_call = outer
            if graph_calls is not None and graph_call is not None:
                with graph_calls.guard:
                    graph_call.end(completed)

    return call


def _caller(code: CodeType) -> FrameType:
    """Dynamo runs a rewritten copy of the function, under the same name."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if (frame.f_code.co_name, frame.f_code.co_filename) == (code.co_name, code.co_filename):
            return frame
        frame = frame.f_back
    raise LookupError(f"the graph of {code.co_name} was called from outside that function")
