"""`debug-agent attach` on jobs that are training. Under Python 3.14 and later these tests go
through `sys.remote_exec`, and before that through gdb."""

import sys
from pathlib import Path

from debug_agent.agent import presets
from debug_agent.agent.analysis.why import why
from debug_agent.agent.attach.requests import ask_all
from debug_agent.agent.attach.targets import find_targets
from tests.attach.jobs import Job
from tests.harness import PATIENCE, wait_for

EVERYTHING = '[probe.all]\nmatch = "**"\ntensors = ["output", "weight"]'

TORCH = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Dropout(), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for step in steps():
        x = torch.randn(64, 32)
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item().hex(), flush=True)
    hooks = [m._forward_hooks | m._forward_pre_hooks for m in model.modules()]
    assert not any(hooks) and not nn.modules.module._global_forward_pre_hooks
    assert sys.gettrace() is None
"""

COMPILED = """
    import torch
    from torch import nn
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_of(x):
        return model(x).square().mean()

    for step in steps():
        optimizer.zero_grad()
        loss_of(torch.ones(4)).backward()
        optimizer.step()
"""

JAX = """
    import jax, jax.numpy as jnp

    @jax.jit
    def train(w):
        def loss_of(w):
            with jax.named_scope("layer"):
                return jnp.tanh(w).sum()
        return w - 0.001 * jax.grad(loss_of)(w), loss_of(w)

    w = jnp.ones(4)
    for step in steps():
        w, loss = train(w)
        print(float(loss).hex(), flush=True)
"""

RANKS = """
    import torch
    from torch import distributed, nn
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    from torch.utils.data import DataLoader
    data = iter(DataLoader(range(10**6), num_workers=1, multiprocessing_context="fork"))
    for step in steps():
        if rank == 1 and os.path.exists("hang"):
            open("hung", "w").close()
            time.sleep(600)  # the late line
        if os.path.exists("sgd") and isinstance(optimizer, torch.optim.Adam):
            spare = torch.optim.SGD(model.parameters())
            open(f"sgd-{rank}", "w").close()
        optimizer.zero_grad()
        model(torch.randn(4)).square().sum().backward()  # the backward line
        optimizer.step()
"""


def sites_measured(agent, run=None):
    return set(agent.values("SELECT DISTINCT site FROM stats", run=run))


def test_100_attaches_leave_the_losses_unchanged(agent):
    agent.start(presets.DEFAULT.replace("every = 50", "every = 1"))
    job = Job(agent, TORCH)
    (target,) = find_targets(job.pid)
    for run in (f"run-{number}" for number in range(100)):
        request = {"action": "attach", "address": agent.address, "run": run}
        assert ask_all([target], request, PATIENCE) == {target: ("attached", run, "")}, job.errors
        job.goes_on()
        answers = ask_all([target], {"action": "detach"}, PATIENCE)
        assert answers == {target: ("detached", run, "")}, job.errors
    losses = job.finish()
    assert losses == job.left_alone(len(losses))
    assert job.errors == "" or "KeyError: '__import__'" in job.errors  # see `repeat_call`
    assert agent.values("SELECT count(DISTINCT run) FROM stats WHERE site = '3'") == [100]
    assert agent.values("SELECT message FROM events WHERE kind = 'rule'") == []


def test_with_no_agent_and_no_config_it_makes_both_and_leaves_nothing_running(agent):
    agent.config.unlink()
    agent.env["DEBUG_AGENT_ADDRESS"] = None
    job = Job(agent, TORCH, launcher=("sh", "-c", '"$0" "$1"; exit $?', sys.executable))
    (pid,) = job.ranks
    assert job.attach("--run", "late").stdout == f"process {pid}: attached, run late\n"
    assert agent.config.read_text() == presets.DEFAULT
    (rank,) = agent.json("status")["ranks"]
    assert rank["step_source"] == "optimizer"
    assert job.attach("--detach").stdout == f"process {pid}: detached, run late\n"
    wait_for(lambda: not list(Path(agent.env["TMPDIR"]).glob("debug-agent-*/*")), "the agent's end")
    losses = job.finish()
    stored = agent.values("SELECT step, number FROM notes WHERE key = 'loss'")
    assert stored and all(losses[step] == value.hex() for step, value in stored)
    assert why(agent.store()).fault is None


def test_a_function_that_was_compiled_before_is_probed(agent):
    agent.start(EVERYTHING)
    job = Job(agent, COMPILED)
    job.attach()
    outputs = "SELECT DISTINCT site FROM stats WHERE tensor = 'output'"
    wait_for(lambda: {"0", "1"} <= set(agent.values(outputs)), "statistics")
    assert "compiled before attach" in agent.status()["ranks"][0]["frameworks"]["torch"]
    job.attach("--detach")
    job.finish()


def test_a_function_that_jax_has_jitted_before_is_probed(agent):
    agent.start('[probe.all]\nmatch = "**"')
    job = Job(agent, JAX)
    job.attach()
    wait_for(lambda: "layer" in sites_measured(agent), "statistics")
    assert "ahead of time is not probed" in agent.status()["ranks"][0]["frameworks"]["jax"]
    job.attach("--detach")
    job.goes_on()
    job.finish()


def test_a_launchers_ranks_are_attached_in_step_and_a_hang_is_explained(agent):
    agent.start('[rule.drift]\nwhen = "rank_drift"\nknown_replicas = true\n' + EVERYTHING)
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    local = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    job = Job(agent, RANKS, (*torchrun, *local), ranks=2, env={"GLOO_SOCKET_IFNAME": "lo"})

    said = job.attach("--run", "adam").stdout.splitlines()
    assert said == [f"process {pid}: attached, run adam" for pid in job.ranks]
    both = """
        SELECT count(DISTINCT mean) FROM stats WHERE tensor = 'weight' AND path = 'weight'
        GROUP BY step HAVING count(DISTINCT rank) = 2
    """
    wait_for(lambda: len(agent.values(both, run="adam")) > 20, "steps of both ranks")
    assert [rank["rules"][0]["note"] for rank in agent.status("adam")["ranks"]] == [None, None]
    job.attach("--detach")
    assert set(agent.values(both, run="adam")) == {1}
    assert why(agent.store(), "adam").fault is None

    job.signal("sgd")  # with an optimizer that keeps no count, the ranks' steps may differ
    wait_for(lambda: len(list(agent.directory.glob("sgd-*"))) == 2, "the second optimizer")
    job.attach("--run", "sgd")
    assert all("attached late" in r["rules"][0]["note"] for r in agent.status("sgd")["ranks"])
    job.attach("--detach")

    job.signal("hang")
    wait_for((agent.directory / "hung").exists, "the hang")
    said = job.attach("--wait", "1", code=1).stdout
    fault = agent.json("why", code=1)["fault"]
    assert [fault[key] for key in ("kind", "rank", "waiting")] == ["stall", 1, [0]]
    assert fault["cause"] in said and fault["cause"].endswith("held up rank 0.")
    lines = [place["user_source"] for place in fault["places"]]
    assert lines == [job.line_with("the backward line"), job.line_with("the late line")]
