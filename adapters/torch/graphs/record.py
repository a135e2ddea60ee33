"""`[graph.*]`: stores a listing of each graph that is compiled or exported."""

from debug_agent.adapters.sdk import Recorder, Steps, current_adapter
from debug_agent.adapters.torch.graphs.listing import graph_hash, graph_module_of, list_graph


def record_graph(program: object, framework: str = "torch") -> None:
    """Takes an `fx.GraphModule` or an ExportedProgram. Does nothing unless attached."""
    if (adapter := current_adapter("torch")) is not None:
        with adapter.runtime.guard:
            adapter.runtime.steps.wake()
            store_listings(adapter.runtime.steps, adapter.runtime.recorder, program, framework)


def store_listings(
    steps: Steps, recorder: Recorder, program: object, framework: str = "torch"
) -> None:
    # Between steps, the plan in force may be one that an edit has already replaced.
    if sections := (steps.plan if steps.in_step else steps.offered).graphs:
        module = graph_module_of(program)
        digest = graph_hash(module)
        for section in sections:
            recorder.listing(section.name, digest, framework, list_graph(module, section))
