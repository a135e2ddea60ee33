"""Hands a marked graph to its backend, and wraps the result so that each call is a `Run`."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import fx

from debug_agent.adapters.torch.compiled import compat, ops
from debug_agent.adapters.torch.compiled.marks import Layout
from debug_agent.adapters.torch.compiled.runs import Run
from debug_agent.adapters.torch.compiled.tracing import Trace, has_ops

Compiled = Callable[..., Any]


def compile_marked(
    trace: Trace,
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
    return _as_runs(layout, compiled) if layout.marks or layout.places else compiled


def _compile(
    trace: Trace,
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
    compiled = backend()  # outside the handler: an error that is not ours must look untouched
    report(reason, key="compiled without taps")
    return compiled


def _disarm(trace: Trace, module: fx.GraphModule, error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    reason = f"the backend failed on a graph with taps, so it was compiled without: {cause!r:.300}"
    _erase(module, [node for inner in _graphs(module) for node in _taps(inner)])
    layout = trace.layout
    layout.marks = [mark for mark in layout.marks if mark.kind == "model" or not mark.place]
    layout.marks = [mark for mark in layout.marks if not mark.tapped]
    for place in layout.places:
        place.armed, place.obstacle = False, reason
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


def _as_runs(layout: Layout, compiled: Compiled) -> Compiled:
    def call(*inputs: Any) -> Any:
        run = None
        if (runs := ops.current_runs()) is not None and (code := layout.code()) is not None:
            with runs.runtime.guard:
                runs.runtime.wake()
                frame = _caller(code)
                run = Run(runs, layout, compat.frame_scope(frame.f_locals, frame.f_globals))
                del frame
                run.begin(inputs)
        outer, ops.running.run, completed = ops.running.run, run, False
        try:
            result = compiled(*inputs)
            completed = True
            return result
        finally:
            ops.running.run = outer
            if runs is not None and run is not None:
                with runs.runtime.guard:
                    run.end(completed)

    return call


def _caller(code: CodeType) -> FrameType:
    """Dynamo runs a rewritten copy of the function, under the same name."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if (frame.f_code.co_name, frame.f_code.co_filename) == (code.co_name, code.co_filename):
            return frame
        frame = frame.f_back
    raise LookupError(f"the graph of {code.co_name} was called from outside that function")
