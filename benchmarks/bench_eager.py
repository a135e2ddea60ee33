"""Eager PyTorch: attached with no probe, with statistics everywhere, and with a rule."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from transformers.debug_utils import DebugUnderflowOverflow

from benchmarks import workloads
from benchmarks.measure import Variant, compare, judge, watching
from debug_agent import adapters
from debug_agent.adapters.core.trees import leaves
from tests.harness import Watch

STATISTICS = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'
RULE = '[rule.nan]\nwhen = "nonfinite"'

IDLE, OURS, HOOKS = (
    "attached, no probe",
    "statistics on outputs and gradients",
    "hand-written hooks",
)
WITH_RULE = "a nonfinite rule on every module"

Step = Callable[[], object]


@contextmanager
def bare(step: Step) -> Iterator[Step]:
    yield step


@contextmanager
def attached(watch: Watch, config: str, model: torch.nn.Module, step: Step) -> Iterator[Step]:
    watch(config, model)
    yield step
    assert watch.status()["dropped"] == 0
    adapters.detach()


@contextmanager
def hand_written_hooks(work: workloads.Workload) -> Iterator[Step]:
    """The same figures of the same tensors, kept in a list and never stored."""
    rows = []

    def measure(tensor: torch.Tensor) -> None:
        x = tensor.detach().float()
        counts = x.isnan().sum(), x.isinf().sum(), (x == 0).sum()
        rows.append((*counts, *x.aminmax(), *torch.std_mean(x, correction=0), x.norm()))

    def hook(_module: object, _inputs: object, output: object) -> None:
        for _, tensor in leaves(output, torch.Tensor):
            measure(tensor)
            if tensor.requires_grad:
                tensor.register_hook(measure)

    with ExitStack() as stack:
        for module in work.model.modules():
            stack.enter_context(module.register_forward_hook(hook))
        yield work.step


@contextmanager
def underflow_overflow(work: workloads.Workload) -> Iterator[Step]:
    """It measures weights, inputs and outputs, but no gradient, and offers no way to remove it."""
    DebugUnderflowOverflow(work.model)
    yield work.step
    for module in work.model.modules():
        module._forward_hooks.clear()


def agent_share(watch: Watch, work: workloads.Workload, seconds: float = 6) -> float:
    """The agent's processor time, as a share of one core, while statistics are on."""

    def used() -> float:
        fields = Path(f"/proc/{watch.agent.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    watch(STATISTICS, work.model)
    before, began = used(), time.perf_counter()
    while time.perf_counter() < began + seconds:
        work.step()
    adapters.detach()
    return (used() - before) / (time.perf_counter() - began)


def measure(
    watch: Watch, work: workloads.Workload, targets: dict[str, float], **timing: int
) -> None:
    variants: dict[str, Variant] = {
        "bare": partial(bare, work.step),
        IDLE: partial(attached, watch, "", work.model, work.step),
        OURS: partial(attached, watch, STATISTICS, work.model, work.step),
        WITH_RULE: partial(attached, watch, RULE, work.model, work.step),
        HOOKS: partial(hand_written_hooks, work),
        "transformers' DebugUnderflowOverflow": partial(underflow_overflow, work),
    }
    results = compare(work.title, variants, targets=targets, **timing)
    share = (results[OURS].ratio - 1) / (results[HOOKS].ratio - 1)
    print(f"  our added time is {share:.2f} of the hooks'; {judge(share <= 0.2, 'at most 0.2')}")
    print(f"  the agent uses {agent_share(watch, work):.1%} of a core")


def with_optimizer(watch: Watch, work: workloads.Workload) -> None:
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-6)

    def step() -> None:
        work.step()
        optimizer.step()

    variants: dict[str, Variant] = {
        "bare": partial(bare, step),
        WITH_RULE: partial(attached, watch, RULE, work.model, step),
    }
    compare(f"{work.title}, and AdamW", variants, rounds=15, calls=2, targets={WITH_RULE: 1.03})


def main() -> None:
    with watching() as watch:
        targets = {IDLE: 1.005, OURS: 1.02, WITH_RULE: 1.03}
        measure(watch, gpt := workloads.distilgpt2(), targets, rounds=20, calls=2)
        with_optimizer(watch, gpt)
        measure(watch, workloads.resnet50(), {}, rounds=8, calls=2)
        measure(watch, workloads.tiny_modules(), {}, rounds=10, calls=20)


if __name__ == "__main__":
    main()
