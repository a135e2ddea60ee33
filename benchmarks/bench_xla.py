"""torch_xla: whole small runs under the default config, and a GPT-2 step with probes."""

import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

os.environ.setdefault("PJRT_DEVICE", "CPU")

import torch
import torch_xla
from transformers import GPT2Config, GPT2Model

from benchmarks.measure import MOST_ROUNDS, QUICK, compare, cpu_seconds, judge, watching
from debug_agent import adapters
from debug_agent.agent import presets
from tests.harness import Agent

STATISTICS = "statistics on every block"
CONFIGS = {
    "not attached": None,
    "attached, no probe": "",
    STATISTICS: '[probe.p]\nmatch = "h.*"\ntensors = ["output", "grad"]',
    "names on every module": '[probe.p]\nmatch = "**"\nactions = ["name"]',
    "[explain]": '[explain]\nexecutions = true\ncompilations = true\nprint_ranks = "1"',
}


def run_whole(agent: Agent, *arguments: str) -> tuple[float, str]:
    """The processor time of the program and of the running agent, and what the program printed."""

    def seconds() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime + cpu_seconds(agent.process.pid)

    before, command = seconds(), [sys.executable, "-m", "benchmarks.xla_run", *arguments]
    printed = subprocess.check_output(command, text=True)
    agent.store()
    return seconds() - before, printed


def whole_runs() -> None:
    rounds = min(5, MOST_ROUNDS)
    print(f"\ntorch_xla: processor time of a whole run under the default config ({rounds} rounds)")
    with watching() as watch:
        watch.agent.edit(presets.DEFAULT)
        run_whole(watch.agent, "denoiser", "watched")  # the agent's start ends with its first write
        for model in ("denoiser", "encoder"):
            ratios = []
            for _ in range(rounds):
                bare, expected = run_whole(watch.agent, model)
                watched, printed = run_whole(watch.agent, model, "watched")
                assert printed == expected, "the loss, compilations or executions differ"
                ratios.append(watched / bare)
            ratio, spread = statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"
            verdict = judge(ratio <= 1.3, "at most 1.3x")
            print(f"  {model:44}{bare:11.3g} s {ratio:8.3f}x ({spread})  {verdict}", flush=True)


def probed_step() -> None:
    torch.manual_seed(0)
    # A small vocabulary and no head: the blocks, which are probed, then take the whole step.
    width, layers = (48, 1) if QUICK else (768, 6)
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    model = GPT2Model(GPT2Config(n_layer=layers, n_embd=width, use_cache=False, **tokens))
    model = model.eval().to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = torch.randint(256, (2, 64)).to("xla")

    def step() -> None:
        model(batch).last_hidden_state.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)

    with watching() as watch:

        @contextmanager
        def variant(config: str | None) -> Iterator[Callable[[], None]]:
            if config is not None:
                watch(config, model)
            yield step
            if config == CONFIGS[STATISTICS]:
                assert watch.probe("p")["dropped"] == 0 < len(watch.stats())
            adapters.detach()

        compare(
            f"torch_xla: GPT-2, {layers} blocks of width {width}, batch 2x64, one training step",
            {name: partial(variant, config) for name, config in CONFIGS.items()},
            rounds=15,
            calls=2,
            warm_up=lambda step: (step(), step()),  # the first step lists sites, or compiles
            targets={STATISTICS: 1.10},
        )


if __name__ == "__main__":
    whole_runs()
    probed_step()
