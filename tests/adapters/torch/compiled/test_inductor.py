"""What Inductor's scheduler makes of the taps. On a GPU, that is where it cuts CUDA graphs."""

from itertools import pairwise

import torch
from torch._inductor import config, utils
from torch._inductor.scheduler import Scheduler

from debug_agent.adapters.torch.compiled import ops


def test_it_cuts_only_at_unsafe_taps_and_keeps_all_in_order(monkeypatch):
    nodes, generate = [], Scheduler.codegen
    monkeypatch.setattr(Scheduler, "codegen", lambda own: (nodes.extend(own.nodes), generate(own)))
    calls = [ops.TAP, ops.MEASURE, ops.TAP, ops.MEASURE]

    def tapped(x, y):
        for mark, op in enumerate(calls):
            op([y if mark % 2 else x], mark)
        return x @ y

    with config.patch(force_disable_caches=True):
        torch.compile(tapped, fullgraph=True)(torch.ones(2, 2), torch.ones(2, 2))
    taps = [node for node in nodes if node.node.op_overload in calls]
    assert [node.node.op_overload for node in taps] == calls
    assert [utils.is_cudagraph_unsafe_op(node.node) for node in taps] == [True, False] * 2
    assert all(first.get_name() in second.ancestors for first, second in pairwise(taps))
