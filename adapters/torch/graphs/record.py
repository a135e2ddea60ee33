"""`[graph.*]`: stores a listing of each graph that is compiled or exported."""

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.session import session
from debug_agent.adapters.torch.graphs.listing import graph_hash, graph_module_of, list_graph

MAX_LISTING_CHARS = 2 << 20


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
        listing = _shortened(list_graph(module, section))
        runtime.recorder.row("graphs", section.name, digest, framework, listing)


def _shortened(listing: str) -> str:
    """Keeps the end too, where the counts are."""
    if len(listing) <= MAX_LISTING_CHARS:
        return listing
    half = MAX_LISTING_CHARS // 2
    head, tail = listing[:half].rpartition("\n")[0], listing[-half:].partition("\n")[2]
    left_out = listing.count("\n") - head.count("\n") - tail.count("\n") - 1
    return f"{head}\n  ... {left_out} lines are left out; DebugPass lists them all\n{tail}"
