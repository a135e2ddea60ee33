"""Scenarios from real machines: forks, proxies, crashes, large dumps, long runs."""

import signal
import socket
import sys
from pathlib import Path

import numpy as np

from tests.e2e.programs import ALL_OUTPUTS, PLAIN, Trainer
from tests.harness import ROOT, free_port, wait_for

STORED = "SELECT count(*), count(DISTINCT seq) FROM stats"


def test_c1_forked_and_spawned_workers_are_quiet_and_no_ranks(agent):
    source = """
        import torch
        from debug_agent import adapters
        adapters.attach()

        class Data(torch.utils.data.Dataset):
            transform = torch.nn.Tanh()
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return adapters.inspect(self.transform(torch.ones(2)), "sample")

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 1)
            for start in ["fork"] * 10 + ["spawn"]:
                options = dict(num_workers=1 + (start == "fork"), multiprocessing_context=start)
                for batch in torch.utils.data.DataLoader(Data(), 2, **options):
                    model(batch)
    """
    assert agent.start(ALL_OUTPUTS).python(source).stderr == ""
    assert len(agent.status()["ranks"]) == 1
    assert agent.values("SELECT site, count(*) FROM stats GROUP BY 1") == [("<root>", 22)]


def test_c2_a_dump_of_200_megabytes(agent):
    agent.start('[probe.p]\nmatch = "big"\nactions = "dump"').python("""
        import torch
        from debug_agent import adapters
        adapters.attach()
        adapters.inspect(torch.arange(50_000_000, dtype=torch.int32).view(torch.float32), "big")
    """)
    (dump,) = agent.rows("FROM dumps")
    assert np.array_equal(
        agent.store().load(dump).view(np.int32), np.arange(50_000_000, dtype=np.int32)
    )


def test_c3_a_long_temporary_directory(agent):
    (long := agent.directory / ("t" * 150)).mkdir()
    environment = {"TMPDIR": long, "DEBUG_AGENT_ADDRESS": None}
    agent.write(ALL_OUTPUTS)
    server = agent.spawn(
        [sys.executable, "-m", "debug_agent.agent", "start", "-c", agent.config], environment
    )
    wait_for(lambda: agent.cli("status", env=environment, code=None).returncode == 0)
    trainer = Trainer(agent, environment)
    trainer.do("train(1)")
    assert trainer.finish() == ""
    directory = Path(agent.json("status", env=environment)["address"].removeprefix("unix:")).parent
    agent.cli("stop", env=environment)
    assert (server.wait(), agent.values(STORED)) == (0, [(4, 4)])
    directory.rmdir()


def test_c4_proxies_are_ignored(agent):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        agent.address = f"127.0.0.1:{free_port()}"
        agent.env |= dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], proxy)
        agent.env |= dict.fromkeys(["no_proxy", "NO_PROXY", "no_grpc_proxy"])
        trainer = Trainer(agent.start(ALL_OUTPUTS))
        trainer.do("train(1)")
        assert trainer.finish() == ""
        assert agent.json("query", "SELECT count(*) AS n FROM stats") == [{"n": 4}]


def test_c5_the_oldest_protobuf(agent):
    oldest = ROOT / "build/oldest-protobuf"
    assert oldest.exists(), "run `make setup`"
    trainer = Trainer(agent.start(ALL_OUTPUTS), {"PYTHONPATH": oldest})
    assert trainer.do("sys.modules['google.protobuf'].__version__") == "4.25.0"
    trainer.do("train(1)")
    assert (trainer.finish(), agent.values(STORED)) == ("", [(4, 4)])


def test_c9_attach_before_the_process_group_and_without_a_launcher(agent):
    source = """
        import sys, torch
        from debug_agent import adapters
        adapters.attach()
        place, rank = "file://" + sys.argv[1], int(sys.argv[2])
        torch.distributed.init_process_group("gloo", place, rank=rank, world_size=2)
        torch.nn.Linear(2, 2)(torch.ones(2))
        adapters.flush()
        torch.distributed.barrier()
    """
    command = [sys.executable, agent.start(ALL_OUTPUTS).script(source), agent.directory / "meet"]
    ranks = [agent.spawn([*command, rank], {"RANK": 7, "SLURM_PROCID": 9}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert len(agent.store().runs()) == 1
    assert agent.values("SELECT rank FROM stats ORDER BY 1") == [0, 1]


def test_a_run_joins_an_agent_that_starts_later(agent):
    trainer = Trainer(agent)
    trainer.do("train(3)")
    agent.start(ALL_OUTPUTS)
    wait_for(lambda: agent.status()["ranks"] and trainer.do("adapters.flush()") == "True")
    trainer.do("train(2)")
    assert trainer.finish().count("no agent answers") == 1
    assert agent.values("SELECT DISTINCT step FROM stats ORDER BY 1") == [3, 4]


def test_c10_the_agent_is_killed_and_restarted(agent):
    trainer = Trainer(agent.start(ALL_OUTPUTS))
    for round_ in range(1, 4):
        trainer.do("train(300)")
        wait_for(lambda: [rank for rank in agent.status()["ranks"] if rank["step"] >= round_ * 300])  # noqa: B023
        agent.stop(signal.SIGKILL)
        trainer.do("train(50)")
        agent.start()
    assert trainer.finish() == ""
    assert agent.values(STORED) == [(4200, 4200)]


def test_c10_the_agent_is_suspended(agent):
    trainer = Trainer(
        agent.start(ALL_OUTPUTS + '\nactions = ["stats", "dump"]\n[queue]\nrows = "200kB"')
    )
    agent.process.send_signal(signal.SIGSTOP)
    trainer.do("train(2000)")
    assert trainer.do("adapters.flush(timeout=0.1)") == "False"
    agent.process.send_signal(signal.SIGCONT)
    trainer.finish()
    for table in ("stats", "dumps"):
        ((stored, distinct),) = agent.values(STORED.replace("stats", table))
        (dropped,) = agent.values("SELECT sum(count) FROM events WHERE cause = ?", table)
        assert 0 < stored == distinct == 8000 - dropped < 8000


def test_c12_an_exception_loses_nothing(agent):
    trainer = Trainer(agent.start(ALL_OUTPUTS))
    print("train(5), model(torch.ones(4)), 1 / 0", file=trainer.process.stdin, flush=True)
    assert "ZeroDivisionError" in trainer.finish(code=1)
    assert agent.values(STORED) == [(24, 24)]


def test_c12_records_leave_unasked_so_that_sigkill_loses_little(agent):
    trainer = Trainer(agent.start(ALL_OUTPUTS))
    trainer.do("train(5)")
    wait_for(lambda: agent.values(STORED) == [(20, 20)])  # with no flush, and no further step
    trainer.process.kill()
    wait_for(lambda: not agent.status()["ranks"][0]["connected"])
    assert agent.values(STORED) == [(20, 20)]


def test_b7_ten_thousand_steps_leave_no_objects_behind(agent):
    probe = (
        ALL_OUTPUTS
        + '\ntensors = ["input", "output", "grad", "weight_grad"]\nactions = ["stats", "trace"]'
    )
    trainer = Trainer(agent.start(probe))
    blocks = (
        "(train({}), adapters.flush(), __import__('gc').collect(), sys.getallocatedblocks())[-1]"
    )
    early, late = (int(trainer.do(blocks.format(steps))) for steps in (1000, 9000))
    assert late - early < 2000  # one object kept in each step would be 9000
    assert agent.status()["ranks"][0]["dropped"] == 0


def test_the_training_process_stays_light(agent):
    source = PLAIN.replace("import torch", "import torch, sys, adapters; adapters.attach()")
    unwanted = "{'pydantic', 'pyarrow', 'duckdb', 'jax', 'tvm', 'debug_agent.agent'}"
    printed = agent.start(ALL_OUTPUTS).python(source + f"    print({unwanted} & set(sys.modules))")
    assert printed.stdout.splitlines()[-1] == "set()"
    assert agent.values(STORED) == [(20, 20)]
