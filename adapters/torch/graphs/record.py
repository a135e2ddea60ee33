"""`[graph.*]`: stores a listing of each graph that is compiled or exported."""

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch.graphs.listing import graph_hash, graph_module_of, list_graph


def record_graph(program: object, framework: str = "torch") -> None:
    """Takes an `fx.GraphModule` or an ExportedProgram. It does nothing unless attached."""
    runtime = session.runtime
    if runtime is not None and not runtime.closed:
        with runtime.guard:
            runtime.wake()
            store_listings(runtime, program, framework)


def store_listings(runtime: Runtime, program: object, framework: str = "torch") -> None:
    # Between steps, the plan in force may be one that an edit has already replaced.
    sections = (runtime.plan if runtime.in_step else runtime.offered).graphs
    if not sections:
        return
    module = graph_module_of(program)
    digest = graph_hash(module)
    for section in sections:
        runtime.recorder.listing(section.name, digest, framework, list_graph(module, section))
