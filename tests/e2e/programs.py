"""Small training programs that several tests run."""

import subprocess
import sys

ALL_OUTPUTS = '[probe.all]\nmatch = "**"'

PLAIN = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(5):
        loss = model(torch.randn(16, 4)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    print(losses, flush=True)
"""

OBEDIENT = """
    import sys, torch
    from debug_agent import adapters
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    adapters.attach(model)

    def train(steps):
        for _ in range(steps):
            model(torch.randn(16, 4)).sum().backward()
            adapters.step()

    print("ready", flush=True)
    for line in sys.stdin:
        print(eval(line), flush=True)
"""


class Trainer:
    """An attached process that does what it is told. A step gives four outputs."""

    def __init__(self, agent, env=None):
        command = [sys.executable, agent.script(OBEDIENT)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.process = agent.spawn(command, env, **pipes)
        self._answer()

    def do(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self._answer()

    def finish(self, code=0):
        """Returns what it wrote to stderr."""
        _, errors = self.process.communicate()
        assert self.process.returncode == code, errors
        return errors

    def _answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return line.strip()
