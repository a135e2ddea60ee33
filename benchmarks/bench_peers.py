"""Statistics on every module's output and gradient: ours, msprobe's and nvdlfw-inspect's.

Each module in `peers` says how that tool's work differs from ours. All share one process, and so
one bare baseline: at level L0 msprobe leaves torch's operators and its call path alone, which is
checked, and its hooks go on a copy of the model.
"""

import gc
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch._dynamo  # wraps torch.manual_seed, which must not be taken for a peer's doing

from benchmarks import workloads
from benchmarks.bench_eager import HOOKS, OURS, STATISTICS, attached, bare, hand_written_hooks
from benchmarks.measure import Result, Variant, compare, judge, watching
from debug_agent import adapters
from tests.harness import Watch

MSPROBE, NVDLFW = "msprobe", "nvdlfw-inspect"
TARGET = 0.2
LEAST_COVERAGE = 0.75
"""A peer that records fewer of our tensors than this is not doing the same work."""


def torchs_functions() -> dict[tuple[object, str], object]:
    owners = torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.autograd
    return {(o, name): f for o in owners for name, f in list(vars(o).items()) if callable(f)}


def our_tensors(watch: Watch, work: workloads.Workload) -> int:
    """How many we record in a step."""
    watch(STATISTICS, work.model)
    work.step()
    (count,) = watch.values("SELECT count(*) FROM stats")
    adapters.detach()
    return count


def rounds_within(seconds: float, variants: Mapping[str, Variant], calls: int) -> int:
    """Also gets every variant past its first step."""
    began = time.perf_counter()
    for variant in variants.values():
        with variant() as step:
            step()
    return max(int(seconds / ((time.perf_counter() - began) * (calls + 1))), 3)


def report(results: Mapping[str, Result]) -> None:
    ours = results[OURS]
    best = min((HOOKS, MSPROBE, NVDLFW), key=lambda name: results[name].ratio)
    share, low, high = (
        (ratio - 1) / (results[best].ratio - 1) for ratio in (ours.ratio, ours.low, ours.high)
    )
    verdict = judge(ours.ratio - 1 <= TARGET * (results[best].ratio - 1), f"at most {TARGET}")
    print(f"  our added time is {share:.2f} ({low:.2f} to {high:.2f}) of the best peer's", end="")
    print(f" ({best}); {verdict}", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", category=UserWarning)  # of a scalar's std, and of hooks
    untouched = torchs_functions()
    from benchmarks.peers.with_msprobe import Msprobe
    from benchmarks.peers.with_nvdlfw import Nvdlfw

    msprobe, nvdlfw = Msprobe(), Nvdlfw()

    def measure(build: Callable[[], workloads.Workload], seconds: float, calls: int) -> None:
        work, recorded = build(), {MSPROBE: [], NVDLFW: []}
        variants: dict[str, Variant] = {
            "bare": partial(bare, work.step),
            OURS: partial(attached, watch, STATISTICS, work.model, work.step),
            HOOKS: partial(hand_written_hooks, work),
            MSPROBE: partial(msprobe.watching, build(), recorded[MSPROBE]),
            NVDLFW: partial(nvdlfw.watching, work, recorded[NVDLFW]),
        }
        rounds = rounds_within(seconds, variants, calls)
        gc.freeze()  # or whoever triggers a collection pays for everyone's imports
        results = compare(work.title, variants, rounds=rounds, calls=calls)
        ours = our_tensors(watch, work)
        for name, counts in recorded.items():
            assert len(counts) > calls and min(counts) >= LEAST_COVERAGE * ours > 0, (name, counts)
        theirs = ", ".join(f"{name} {min(counts)}" for name, counts in recorded.items())
        print(f"  tensors recorded in a step: ours {ours}, {theirs}")
        now = torchs_functions()
        patched = [key for key, function in untouched.items() if now[key] is not function]
        assert not patched, f"the baseline is not bare: {patched}"
        report(results)

    with watching() as watch:
        measure(workloads.distilgpt2, seconds=48, calls=1)
        measure(workloads.resnet50, seconds=34, calls=1)
        measure(workloads.tiny_modules, seconds=24, calls=4)


if __name__ == "__main__":
    main()
