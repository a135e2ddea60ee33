"""One elastic torchrun job with a rank on each host, which trains one run after another.

Starting torch is the main cost of the tests, so they share the job, and steer it through a file.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid

from tests.harness import PATIENCE, wait_for

PROGRAM = """
    import json, os, socket, sys, time
    from pathlib import Path
    import torch, torch.distributed as dist
    from debug_agent import adapters
    from debug_agent.adapters.core.session import session

    orders, host = Path(sys.argv[1]), socket.gethostname()
    dist.init_process_group("gloo")

    def read_order():
        return json.loads(orders.read_text())

    def next_order():
        time.sleep(0.2)
        dist.broadcast_object_list(order := [read_order()])
        return order[0]

    def tell(**state):
        state |= {"rank": dist.get_rank(), "pid": os.getpid(), "launcher": os.getppid()}
        Path("draft.json").write_text(json.dumps(state))
        Path("draft.json").replace("state.json")

    class Fragile(torch.nn.Module):
        act = None
        def forward(self, x):
            while self.act == "hang" and read_order().get(host) == "hang":
                time.sleep(0.1)  # the hang
            return (-1 - x.abs()).sqrt() if self.act == "nan" else x.tanh()

    def train(run):
        net = torch.nn.Sequential(torch.nn.Linear(4, 8), Fragile(), torch.nn.Linear(8, 1))
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        adapters.attach(model, run=run, required=True)
        steps, acted_at = 0, None
        while (order := next_order())["run"] == run and not order.get("pause"):
            net[1].act = order.get(host)
            if net[1].act and acted_at is None:
                acted_at = steps
            tell(run=run, steps=steps, acted_at=acted_at, paused=False)
            adapters.note(**{f"n{number}": steps for number in range(20)})
            model(torch.randn(16, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            steps += 1
        if order["run"] == run:
            assert adapters.flush(120)
            tell(run=run, steps=steps, records=session.runtime.recorder.outbox.records, paused=True)
            while read_order() == order:  # with no collective, so a peer's death goes unnoticed
                time.sleep(0.2)
            while next_order()["run"] == run:
                pass
        adapters.detach()

    while True:
        if (order := next_order())["size"] == dist.get_world_size() and not order.get("pause"):
            train(order["run"])
"""


class ElasticJob:
    def __init__(self, hosts):
        self.hosts = self.members = hosts
        self.run = None
        self._orders = hosts[0].directory.parent / "orders.json"
        self._launchers = {}

    def begin(self):
        """Starts a new run on all hosts."""
        self.run, self.members = uuid.uuid4().hex, self.hosts
        self.order()
        for host in self.hosts:
            if host not in self._launchers:
                self._launch(host)
        self.advance(3)

    def order(self, **order):
        """All ranks follow it from the same step. A host's name is the key for its own act."""
        order |= {"run": self.run, "size": len(self.members)}
        (draft := self._orders.with_suffix(".draft")).write_text(json.dumps(order))
        draft.replace(self._orders)

    def state(self, host):
        """What the host's rank last said of itself, in this run."""
        path = host.directory / "state.json"
        state = json.loads(path.read_text()) if path.exists() else {}
        return state if state.get("run") == self.run else {}

    def wait(self, condition, what):
        def met():
            time.sleep(0.2)  # asking more often would starve the hosts
            assert all(launcher.poll() is None for launcher in self._launchers.values())
            return condition()

        try:
            return wait_for(met, what)
        except (AssertionError, TimeoutError) as error:
            for host in self.hosts:
                log = (host.directory / "job.log").read_text()
                error.add_note(f"{host.name}:\n{log[-2000:]}\n{host.log()[-2000:]}")
            raise

    def advance(self, steps):
        def reached(target):
            states = [self.state(host) for host in self.members]
            return all(s and not s["paused"] and s["steps"] >= target for s in states) and states

        first = self.wait(lambda: reached(0), "all ranks to train")[0]["steps"]
        self.wait(lambda: reached(first + steps), "more steps")

    def pause(self):
        """These processes hand over their records, and take no more steps in this run. Returns
        their states, by host."""
        self.order(pause=True)
        self.wait(lambda: all(self.state(host)["paused"] for host in self.members), "the pause")
        return {host.name: self.state(host) for host in self.members}

    def kill(self, host):
        """Kills the host's rank. Its launcher is held back until the agent has seen the death, so
        that the agent learns the signal, and no other rank ends first."""
        state, nsenter = self.state(host), self._launchers[host]
        host.signal(state["launcher"], signal.SIGSTOP)
        os.waitpid(nsenter.pid, os.WUNTRACED)  # it stops with its child, and wakes the child again
        host.signal(state["pid"], signal.SIGKILL)
        self.wait(lambda: not host.status(self.run)["ranks"][-1]["connected"], "the death")
        nsenter.send_signal(signal.SIGCONT)

    def remove(self, host):
        """Its launcher ends its rank and leaves, as when a machine is taken back."""
        host.signal(self.state(host)["launcher"], signal.SIGTERM)
        self._launchers.pop(host).wait(PATIENCE)
        self.members = [member for member in self.members if member is not host]

    def _launch(self, host):
        first = self.hosts[0]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes=2:{len(self.hosts)}"]
        command += ["--max-restarts=20", "--rdzv-backend=c10d", f"--rdzv-endpoint={first.name}"]
        command += [f"--rdzv-conf=last_call_timeout=5,read_timeout={PATIENCE}", "--rdzv-id=job"]
        command += ["--monitor-interval=0.5", host.script(PROGRAM, "job.py"), self._orders]
        env = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": 1}
        # In the launchers' own store, restarted ranks may read the addresses of the old ones.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = 1
        with (host.directory / "job.log").open("a") as log:
            self._launchers[host] = host.spawn(command, env, stdout=log, stderr=subprocess.STDOUT)
