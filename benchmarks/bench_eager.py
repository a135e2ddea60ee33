"""Eager PyTorch: attached with no probe, with statistics everywhere, and with a rule."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from benchmarks import workloads
from benchmarks.measure import Step, Variant, compare, watching
from debug_agent import adapters
from tests.harness import Watch

STATISTICS = '[probe.all]\nmatch = "**"\ntensors = ["output", "grad"]'
RULE = '[rule.nan]\nwhen = "nonfinite"\nthen = ["log", "dump"]'
IDLE, OURS = "attached, no probe", "statistics on outputs and gradients"
WITH_RULE = "nonfinite with dump on every module"
CONFIGS = {IDLE: "", OURS: STATISTICS, WITH_RULE: RULE}


@contextmanager
def attached(watch: Watch, config: str, work: workloads.Workload) -> Iterator[Step]:
    watch(config, work.model, run="bench")  # one run, or the agent would follow dozens
    for _ in range(2):  # the first step's end lists the sites, and has the agent open the run
        work.rehearse(work.step)
    assert adapters.flush()
    yield work.step
    assert watch.status()["dropped"] == 0
    adapters.detach()


def measure(
    watch: Watch, work: workloads.Workload, rounds: int, calls: int, targets: dict[str, float]
) -> None:
    variants: dict[str, Variant] = {"bare": partial(nullcontext, work.step)}
    variants |= {name: partial(attached, watch, config, work) for name, config in CONFIGS.items()}
    compare(
        work.title, variants, rounds=rounds, calls=calls, warm_up=work.rehearse, targets=targets
    )


def main() -> None:
    with watching() as watch:
        measure(watch, workloads.distilgpt2(), 40, 1, {IDLE: 1.005, OURS: 1.015, WITH_RULE: 1.03})
        measure(watch, workloads.tiny_modules(), 12, 10, {OURS: 1.4, WITH_RULE: 1.6})
        measure(watch, workloads.tiny_modules(2), 12, 1000, {})  # shows the fixed cost of a step


if __name__ == "__main__":
    main()
