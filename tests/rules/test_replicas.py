"""Two real ranks under the default config: replicas that drift, and data that is not divided."""

from debug_agent.agent import presets
from debug_agent.agent.analysis.why import why
from tests.rules.test_ranks import TORCHRUN

PROGRAM = """
    import copy, torch
    from torch import distributed, nn
    from debug_agent import adapters

    def train(mistake):
        adapters.attach(run=mistake, required=True)
        torch.manual_seed(rank if mistake == "unwrapped" else 0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        called = model if mistake == "unwrapped" else nn.parallel.DistributedDataParallel(model)
        if mistake == "lost":
            called.register_comm_hook(None, lose_sometimes)
        if mistake == "replaced":
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.manual_seed(0 if mistake == "same" else rank)
        for step in range(30):
            x = torch.randn(64, 4)
            if mistake == "spike" and (rank, step) == (1, 25):
                x *= 30
            output = (model if mistake == "bypassed" else called)(x)
            optimizer.zero_grad()
            (output - x.mean(1, keepdim=True)).square().mean().backward()
            if mistake == "clipped" and rank == 0:
                nn.utils.clip_grad_norm_(model[0].parameters(), 0.01)
            optimizer.step()
        adapters.detach()

    def lose_sometimes(_, bucket):
        future = distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
        is_lost = next(transfers) == 13 and rank == 1
        return future.then(lambda done: done.value()[0] * (not is_lost) / 2)

    distributed.init_process_group("gloo")
    rank, transfers = distributed.get_rank(), iter(range(100))
    for mistake in "none unwrapped same spike bypassed clipped replaced lost".split():
        train(mistake)
    distributed.barrier()
"""


def test_known_replicas_batches_and_one_ranks_spike(agent):
    agent.start(presets.DEFAULT).execute([*TORCHRUN, agent.script(PROGRAM)])
    agent.stop()
    verdicts = {run: why(agent.store(), run) for run in agent.store().runs()}
    faults = {run: v.fault and (v.fault["kind"], v.fault["step"]) for run, v in verdicts.items()}
    assert faults == {
        **dict.fromkeys(["none", "unwrapped", "same"]),
        **dict.fromkeys(["bypassed", "clipped", "replaced"], ("rank_drift", 1)),
        "lost": ("rank_drift", 20),
        "spike": ("spike", 25),
    }
    assert verdicts["spike"].fault["rank"] == 1
    assert (verdicts["none"].notices, verdicts["none"].unwatched) == ([], [])
    assert "2 data-parallel ranks get the same batches" in verdicts["same"].notices[0]["cause"]
    assert (
        "no weight that DDP or DTensor is known to replicate" in verdicts["unwrapped"].unwatched[0]
    )
