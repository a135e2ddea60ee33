"""Statistics on every module's output and gradient: ours, and those of four other ways.

Each module in `peers` says how that tool's work differs from ours. All share one process, and so
one bare baseline: at level L0 msprobe leaves torch's operators and its call path alone, which is
checked, and its hooks go on a copy of the model.
"""

import gc
import warnings
from contextlib import nullcontext
from functools import partial

import torch
import torch._dynamo  # wraps torch.manual_seed, which must not be taken for a peer's doing

from benchmarks import workloads
from benchmarks.bench_eager import OURS, STATISTICS, attached
from benchmarks.measure import Variant, agent_seconds, compare, report_share, watching
from benchmarks.peers.with_hooks import hand_written_hooks, underflow_overflow
from debug_agent import adapters

HOOKS, MSPROBE, NVDLFW = "hand-written hooks", "msprobe", "nvdlfw-inspect"
LEAST_COVERAGE = 0.75
"""A peer that records fewer of our tensors than this is not doing the same work."""


def torchs_functions() -> dict[tuple[object, str], object]:
    owners = torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.autograd
    return {(o, name): f for o in owners for name, f in list(vars(o).items()) if callable(f)}


def main() -> None:
    warnings.filterwarnings("ignore", category=UserWarning)  # of a scalar's std, and of hooks
    untouched = torchs_functions()
    from benchmarks.peers.with_msprobe import Msprobe
    from benchmarks.peers.with_nvdlfw import Nvdlfw

    msprobe, nvdlfw = Msprobe(), Nvdlfw()

    def measure(work: workloads.Workload, rounds: int, calls: int) -> None:
        recorded: dict[str, list[int]] = {MSPROBE: [], NVDLFW: []}
        variants: dict[str, Variant] = {
            "bare": partial(nullcontext, work.step),
            OURS: partial(attached, watch, STATISTICS, work),
            HOOKS: partial(hand_written_hooks, work),
            MSPROBE: partial(msprobe.watching, work.twin(), recorded[MSPROBE]),
            NVDLFW: partial(nvdlfw.watching, work, recorded[NVDLFW]),
            "DebugUnderflowOverflow (no gradients)": partial(underflow_overflow, work),
        }
        work.step()
        gc.freeze()  # or whoever triggers a collection pays for everyone's imports
        results = compare(work.title, variants, rounds=rounds, calls=calls, warm_up=work.rehearse)

        watch(STATISTICS, work.model)
        work.step()
        (ours,) = watch.values("SELECT count(*) FROM stats")
        agent = agent_seconds(watch, work.step)
        adapters.detach()
        for name, counts in recorded.items():
            assert len(counts) > calls and min(counts) >= LEAST_COVERAGE * ours > 0, (name, counts)
        theirs = ", ".join(f"{name} {min(counts)}" for name, counts in recorded.items())
        print(f"  tensors recorded in a step: ours {ours}, {theirs}")
        now = torchs_functions()
        patched = [key for key, function in untouched.items() if now[key] is not function]
        assert not patched, f"the baseline is not bare: {patched}"
        report_share(results, OURS, (HOOKS, MSPROBE, NVDLFW), agent)

    with watching() as watch:
        measure(workloads.distilgpt2(), rounds=10, calls=1)
        measure(workloads.resnet50(), rounds=10, calls=1)
        measure(workloads.tiny_modules(), rounds=8, calls=4)


if __name__ == "__main__":
    main()
