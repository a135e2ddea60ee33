"""Interleaved timing. Every figure is a ratio to a baseline that ran just before and just after."""

import operator
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from debug_agent import adapters
from tests.harness import Agent, Watch

Average = Callable[[list[float]], float]
Step = Callable[[], object]
Variant = Callable[[], AbstractContextManager[Step]]
"""Sets things up, gives the function to time, and cleans up. Only that function is timed."""

QUICK = bool(os.environ.get("BENCH_QUICK"))
"""Two rounds: shows that a benchmark runs, and nothing about speed."""
MOST_ROUNDS = 2 if QUICK else int(os.environ.get("BENCH_ROUNDS", 1000))
"""Fewer rounds take less time, and give wider intervals."""


@dataclass(frozen=True)
class Result:
    seconds: float
    ratio: float
    low: float
    high: float
    """`low` to `high` is a 95% bootstrap interval for the average of the rounds' ratios."""


@contextmanager
def watching() -> Iterator[Watch]:
    """A real agent that stores into a temporary directory; call the result to attach."""
    with tempfile.TemporaryDirectory() as directory:
        agent = Agent(directory).start()
        os.environ["DEBUG_AGENT_ADDRESS"] = agent.address
        try:
            yield Watch(agent)
        finally:
            adapters.detach()
            agent.close()


def ready(steps: Mapping[str, Step]) -> dict[str, Variant]:
    """Variants that need no setting up, and so can take turns call by call."""
    return {name: partial(nullcontext, step) for name, step in steps.items()}


def compare(
    title: str,
    variants: Mapping[str, Variant],
    *,
    rounds: int = 20,
    calls: int = 3,
    warm_up: Callable[[Step], object] | None = operator.call,
    targets: Mapping[str, float] | None = None,
    clock: Callable[[], float] = time.perf_counter,
    average: Average = statistics.median,
) -> dict[str, Result]:
    """Prints each variant's time over the first one's, and whether it is within its target.

    The median ignores disturbed rounds. Give the mean as `average` if rare work has to count.
    """

    def turn(name: str) -> float:
        with variants[name]() as function:
            if warm_up:
                warm_up(function)
            began = clock()
            for _ in range(calls):
                function()
            return (clock() - began) / calls

    (base, *others), chance, rounds = variants, random.Random(0), min(rounds, MOST_ROUNDS)
    times: dict[str, list[float]] = {name: [] for name in others} | {base: [turn(base)]}
    ratios: dict[str, list[float]] = {name: [] for name in others} | {base: [1.0]}
    for _ in range(rounds):
        for name in chance.sample(others, len(others)):
            times[name].append(turn(name))
            times[base].append(turn(base))
            ratios[name].append(times[name][-1] / statistics.fmean(times[base][-2:]))
    results = {name: _result(times[name], ratios[name], chance, average) for name in variants}
    print(f"\n{title} ({rounds} rounds of {calls})")
    for name, result in results.items():
        spread = f"{result.ratio:8.3f}x ({result.low:.3f} to {result.high:.3f})"
        target = (targets or {}).get(name)
        verdict = "" if target is None else judge(result.ratio <= target, f"at most {target}x")
        print(f"  {name:44}{result.seconds * 1e3:11.4g} ms{spread}  {verdict}".rstrip(), flush=True)
    return results


def megabytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) * 1024e-6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def agent_seconds(watch: Watch, step: Step) -> float:
    """The agent's processor time for each step."""
    before, steps = cpu_seconds(watch.agent.process.pid), 0
    deadline = time.perf_counter() + (1 if QUICK else 8)
    while time.perf_counter() < deadline:
        step()
        steps += 1
    return (cpu_seconds(watch.agent.process.pid) - before) / steps


def report_share(
    results: Mapping[str, Result], ours: str, peers: Iterable[str], agent: float
) -> None:
    """Our added time over the best peer's. The agent's counts in full, as if it had no core."""
    best, own = min(peers, key=lambda name: results[name].ratio), results[ours]
    extra = agent / next(iter(results.values())).seconds
    share, low, high = (
        (ratio - 1 + extra) / (results[best].ratio - 1) for ratio in (own.ratio, own.low, own.high)
    )
    print(f"  the agent takes {agent * 1e3:.2f} ms of processor time a step")
    print(f"  with that, we add {share:.2f} ({low:.2f} to {high:.2f}) of what {best} adds", end="")
    print(f"; {judge(share <= 0.2 and results[best].ratio > 1, 'at most 0.2')}", flush=True)


def judge(met: bool, target: str) -> str:
    return f"target {target}: {'met' if met else 'MISSED'}"


def _result(
    own: list[float], ratios: list[float], chance: random.Random, average: Average
) -> Result:
    resampled = sorted(average(chance.choices(ratios, k=len(ratios))) for _ in range(1000))
    return Result(average(own), average(ratios), resampled[25], resampled[974])
