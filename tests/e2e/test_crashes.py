"""How a run ended: by an exception, by a signal, or by its own choice."""

import json
import subprocess
import sys

import pytest

from debug_agent.agent.analysis.why import why
from debug_agent.agent.ui.report import report
from debug_agent.agent.ui.runs import Runs
from tests.harness import ROOT, Agent, wait_for

# Importing PyTorch is most of the cost, so one process forks a child for each way to end.
ENDINGS = """
    import multiprocessing, os, signal, sys, time, torch
    from torch import nn
    from debug_agent import adapters

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(4, 4)
        def forward(self, x, scale=None):
            x = x.flatten(0, 1)
            return self.mix(x) * scale  # the user's line

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Block(), Block()])
        def forward(self, x, width):
            self.blocks[0](x, scale=torch.ones(4))
            return self.blocks[1](x, scale=torch.ones(width))

    def train(_, how):
        adapters.attach(run=how)
        model, leaked = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            last = step == 4
            width = 7 if last and how in ("shape", "wrapped", "caught") else 4
            if last and how == "memory":
                torch.empty(2**60, dtype=torch.uint8)
            if last and how == "kill":
                adapters.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            if last and how == "interrupt":
                raise KeyboardInterrupt
            if last and how == "immediate":
                os._exit(5)
            try:
                model(torch.ones(2, 3, 4), width).sum().backward()
            except RuntimeError:
                if how != "caught":
                    raise
                sys.exit(2)
            leaked.append(torch.ones(4 << 20))
            time.sleep(0.03)
            optimizer.step()

    torch.set_num_threads(1)
    torch.optim.SGD(Net().parameters(), lr=0.1).step()
    for how in ("healthy", "shape", "memory", "kill", "interrupt", "immediate", "caught"):
        child = multiprocessing.get_context("fork").Process(target=train, args=(0, how))
        child.start()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)  # so that /proc keeps its status
        multiprocessing.process._children.discard(child)
    try:
        torch.multiprocessing.start_processes(train, ("wrapped",), start_method="fork")
    except torch.multiprocessing.ProcessRaisedException:
        print("all have ended", flush=True)
    input()
"""

# With an adapter for NumPy, a program starts in a fraction of the time.
LIGHT = """
    import os, signal, sys, numpy
    from debug_agent import adapters

    def scale(batch):
        return batch["x"] @ numpy.ones(3)

    if sys.argv[1] == "early":
        open("/nowhere/data")
    for step in range(3):
        adapters.inspect(numpy.ones(2), "x")
        adapters.step()
    if sys.argv[1] == "raise":
        scale({"x": numpy.ones((5, 2), "float32")})
    if sys.argv[1] == "leak":
        raise ValueError(f"cannot log in with {sys.argv[3]}")
    if sys.argv[1] == "segfault":
        adapters.flush()
        os.kill(os.getpid(), signal.SIGSEGV)
    if sys.argv[1] == "exit":
        raise SystemExit(4)
"""


def line_with(agent, text):
    lines = (path := agent.directory / "train.py").read_text().splitlines()
    return f"{path}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    agent = Agent(tmp_path_factory.mktemp("endings"))
    try:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        parent = agent.start().spawn([sys.executable, agent.script(ENDINGS)], **pipes)
        assert parent.stdout.readline() == "all have ended\n"
        endings = "SELECT DISTINCT run FROM processes WHERE event NOT IN ('began', 'memory')"
        wait_for(lambda: len(agent.values(endings)) == 8, "every ending to be stored")
        yield agent
    finally:
        agent.close()


@pytest.fixture
def light(agent):
    agent.install_adapter("numpy", "numpy_adapter:NumpyAdapter")
    agent.env["PYTHONPATH"] = f"{ROOT / 'examples'}:{agent.directory}"
    agent.write('[rule.r]\nwhen = "nonfinite"')
    agent.script(LIGHT)
    return agent


@pytest.mark.parametrize("run", ["shape", "wrapped"])
def test_a_crash_has_its_site_line_and_inputs_with_no_probe_at_all(ended, run):
    found = why(ended.store(), run)
    fault = found.fault
    assert [fault[key] for key in ("kind", "step", "site")] == ["crash", 4, "blocks.1"]
    assert fault["user_source"] == line_with(ended, "the user's line")
    assert fault["inputs"] == [
        {"path": "0", "dtype": "float32", "shape": [2, 3, 4]},
        {"path": "scale", "dtype": "float32", "shape": [7]},
    ]
    cause, line, *_, advice = found.lines()
    assert cause.startswith("Rank 0 crashed in blocks.1 at step 4, with RuntimeError: The size")
    assert (cause, line) == (fault["cause"], f"Your line: {fault['user_source']}")
    assert advice.startswith("Try: ")
    assert found.ended.state == "crashed"


def test_a_failed_allocation_is_called_out_of_memory(ended):
    fault = why(ended.store(), "memory").fault
    assert fault["cause"].startswith("Rank 0 ran out of memory at step 4")
    assert fault["user_source"] == line_with(ended, "torch.empty")


def test_a_kill_has_its_signal_and_the_memory_of_the_last_steps(ended):
    answer = ended.json("why", "--run", "kill", code=1)
    fault = answer["fault"]
    assert [fault[key] for key in ("kind", "signal", "step")] == ["killed", "SIGKILL", 4]
    assert [point["step"] for point in fault["memory"]] == [0, 1, 2, 3]
    grown = fault["memory"][3]["host_bytes"] - fault["memory"][1]["host_bytes"]
    assert grown == pytest.approx(2 * (16 << 20), rel=0.25)
    assert (answer["ended"]["state"], answer["notices"]) == ("killed", [])


@pytest.mark.parametrize(
    ("run", "state", "notices"),
    [
        ("healthy", "finished", []),
        ("caught", "finished", []),
        ("immediate", "finished", ["exit"]),
        ("interrupt", "killed", ["interrupted"]),
    ],
)
def test_an_end_that_was_chosen_is_no_fault(ended, run, state, notices):
    found = why(ended.store(), run)
    assert (found.fault, found.ended.state) == (None, state)
    assert [notice["kind"] for notice in found.notices] == notices


def test_the_report_says_what_why_says(ended):
    run = Runs(ended.store()).open("shape")
    text = report(run)
    assert "Report on run shape (crashed)" in text
    assert f"<noscript><p>{why(ended.store(), 'shape').fault['cause']}</p>" in text


@pytest.mark.parametrize(
    ("how", "code", "kind", "text"),
    [
        ("raise", 1, "crash", "Inputs of your function: batch.x: float32[5, 2]."),
        ("early", 1, "crash", "at step 0, with FileNotFoundError"),
        ("segfault", 139, "killed", "Rank 0 was killed by SIGSEGV at step 3"),
        ("exit", 4, None, "Notice: Rank 0 exited with code 4 at step 3."),
    ],
)
def test_how_the_command_of_run_ended(light, how, code, kind, text):
    light.run(sys.executable, "train.py", how, code=code)
    found = why(light.store())
    assert (found.fault and found.fault["kind"]) == kind
    assert text in "\n".join(found.lines())


def test_the_beginning_is_stored_without_secrets(light):
    (git := light.directory / ".git").mkdir()
    (git / "HEAD").write_text("ref: refs/heads/main\n")
    (git / "packed-refs").write_text(f"{'a' * 40} refs/heads/other\n{'b' * 40} refs/heads/main\n")
    arguments = ["--hf-token", "hunter21", "--api_key=hunter22", "db.password=hunter23"]
    arguments += ["https://me:hunter24@host/data", "--tokenizer", "gpt2"]
    env = {"NCCL_DEBUG": "INFO", "NCCL_SECRET": "hunter25", "OTHER": "hunter26"}
    light.run(sys.executable, "train.py", "leak", *arguments, env=env, code=1)
    (began,) = light.rows("FROM processes WHERE event = 'began'")
    assert began["command"].endswith("https://redacted@host/data --tokenizer gpt2")
    assert json.loads(began["environment"])["NCCL_DEBUG"] == "INFO"
    assert json.loads(began["versions"])["numpy"] == sys.modules["numpy"].__version__
    assert (began["git_commit"], began["devices"]) == ("b" * 40, '["cpu"]')
    assert why(light.store()).fault["message"] == "ValueError: cannot log in with redacted"
    assert "hunter2" not in str(light.rows("FROM processes"))


def test_of_ranks_that_die_under_torchrun_the_first_is_named(agent):
    agent.script("""
        import torch
        from torch import distributed
        distributed.init_process_group("gloo")
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            for step in range(4):
                width = 3 if (distributed.get_rank(), step) == (1, 2) else 2
                model(torch.ones(width)).sum().backward()
                optimizer.step()
        finally:
            distributed.destroy_process_group()
    """)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    agent.run(*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py", code=1)
    found = why(agent.store())
    assert [found.fault[key] for key in ("kind", "rank", "step", "site")] == ["crash", 1, 2, "0"]
    assert found.fault["died_later"] == [0]
    assert [(rank.rank, rank.attempt) for rank in found.ended.ranks] == [(0, 0), (1, 0)]
