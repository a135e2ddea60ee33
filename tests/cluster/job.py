"""A DDP job under torchrun, with two ranks on each node, that a test steers through files."""

import json
import subprocess
import sys

from tests.harness import PATIENCE, free_port, wait_for

PROGRAM = """
    import json, sys, time
    from pathlib import Path
    import torch, torch.distributed as dist
    from debug_agent import adapters
    from debug_agent.adapters.core.session import session

    signs = Path(sys.argv[1])
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    class Fragile(torch.nn.Module):
        broken = False
        def forward(self, x):
            return (-1 - x.abs()).sqrt() if self.broken else x.tanh()

    def train(attached, steps=None):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), Fragile(), torch.nn.Linear(8, 1))
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed(rank)
        if attached:
            adapters.attach(model, run="job", required=True)
        losses = []
        while len(losses) != steps:
            if attached and rank == 3 and not net[1].broken and (signs / "break").exists():
                net[1].broken = True
                (signs / "broken-at").write_text(str(len(losses)))
            x = torch.randn(16, 4)
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item().hex())
            if attached:
                time.sleep(0.05)
                dist.all_reduce(over := torch.tensor(int((signs / "finish").exists())))
                if over:
                    break
        return losses

    result = {"losses": train(attached=True)}
    outbox = session.runtime.recorder.outbox
    result["flushed"] = adapters.flush(120)
    adapters.detach()
    result |= {"records": outbox.records, "dropped": outbox.dropped}
    if (signs / "finish").read_text() == "and replay":
        result["unprobed"] = train(attached=False, steps=len(result["losses"]))
    (signs / f"rank{rank}.json").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()
"""


class Job:
    def __init__(self, nodes):
        self.signs = nodes.config.parent
        self._nodes = nodes
        self._launchers = []
        port = free_port()
        for number, agent in enumerate(nodes):
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += ["--nproc-per-node=2", f"--node-rank={number}", "--local-addr=127.0.0.1"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            with (agent.directory / "job.log").open("w") as log:
                self._launchers.append(
                    agent.spawn(
                        [*command, agent.script(PROGRAM), self.signs],
                        {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1},
                        stdout=log,
                        stderr=subprocess.STDOUT,
                    )
                )

    def wait(self, condition, what):
        """Gives `condition` the status of all four ranks, and returns that."""

        def met():
            assert all(launcher.poll() is None for launcher in self._launchers), self._logs()
            ranks = [rank for agent in self._nodes for rank in agent.status("job")["ranks"]]
            return len(ranks) == 4 and condition(ranks) and ranks

        return wait_for(met, what)

    def advance(self, steps):
        target = self.wait(lambda _: True, "all ranks")[0]["step"] + steps
        self.wait(lambda ranks: all(rank["step"] >= target for rank in ranks), "more steps")

    def finish(self, sign=""):
        (draft := self.signs / "sign").write_text(sign)
        draft.replace(self.signs / "finish")
        assert [launcher.wait(PATIENCE) for launcher in self._launchers] == [0, 0], self._logs()
        return [json.loads((self.signs / f"rank{rank}.json").read_text()) for rank in range(4)]

    def close(self):
        """torchrun gives its workers sessions of their own, so it must end them itself."""
        for launcher in self._launchers:
            launcher.terminate()
        for launcher in self._launchers:
            launcher.wait(PATIENCE)

    def _logs(self):
        return "\n".join((agent.directory / "job.log").read_text()[-3000:] for agent in self._nodes)
