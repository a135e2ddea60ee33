"""Each private torch_xla API does what the adapter relies on."""

import torch
import torch_xla
from torch_xla.debug import metrics

from debug_agent.adapters.torch_xla import compat


def test_to_host_runs_no_graph_for_synced_tensors():
    tensor = torch.ones(2).to("xla") * 3
    torch_xla.sync(wait=True)
    metrics.clear_all()
    assert compat.to_host([tensor])[0].tolist() == [3, 3]
    assert metrics.metric_data("ExecuteTime") is None


def test_asking_whether_the_runtime_is_up_does_not_start_it(agent):
    printed = agent.python("""
        import torch_xla
        from debug_agent.adapters.torch_xla.compat import is_runtime_up
        print(is_runtime_up(), is_runtime_up(), torch_xla.device() and is_runtime_up())
    """)
    assert printed.stdout.split() == ["False", "False", "True"]
