"""The health figures of two real ranks, with replicated and with sharded weights."""

import json

import numpy as np
import pytest

from debug_agent.agent.analysis.health import health
from tests.harness import ROOT
from tests.health_model import PROBES, RULES, SITES
from tests.rules.test_ranks import TORCHRUN

PROGRAM = """
    import json, pathlib, torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard
    from debug_agent import adapters
    from tests.health_model import Model, batches, train

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for run in ("replicated", "sharded"):
        model = Model()
        if run == "sharded":
            options = {"called": fully_shard(model), "whole": lambda tensor: tensor.full_tensor()}
        else:
            options = {"called": nn.parallel.DistributedDataParallel(model)}
        adapters.attach(model, run=run, required=True)
        expected = train(model, batches(rank), **options)
        pathlib.Path(f"{run}{rank}.json").write_text(json.dumps(expected))
        adapters.detach()
    distributed.barrier()
"""


def of_both(first, second):
    """Weights and their gradients are the same on both ranks, and the batches differ."""
    load, underflow = (np.add(first[name], second[name]) for name in ("load", "underflow"))
    return first | {
        "dead_share": (first["dead_share"] + second["dead_share"]) / 2,
        "underflow_share": underflow[0] / underflow[1],
        "attention_logit": max(first["attention_logit"], second["attention_logit"]),
        "expert_imbalance": load.max() / load.mean(),
    }


def test_shards_merge_and_replicas_count_once(agent):
    agent.start(PROBES + RULES)
    agent.execute([*TORCHRUN, agent.script(PROGRAM)], env={"PYTHONPATH": ROOT})
    for run in ("replicated", "sharded"):
        ranks = [json.loads((agent.directory / f"{run}{n}.json").read_text()) for n in range(2)]
        found = health(agent.store(), run)
        for name, site in SITES.items():
            expected = [step[name] for step in map(of_both, *ranks)]
            assert found.layers[site][name].values == pytest.approx(expected, rel=1e-5), (run, name)
        one_rank = health(agent.store(), run, condition="rank = 1")
        assert ("lacks some shards of up" in one_rank.about["grad_norm"]) == (run == "sharded")
        messages = agent.values("SELECT message FROM events WHERE cause = 'grad_norm'", run=run)
        assert {m.endswith("in this rank's shards") for m in messages} == {run == "sharded"}
