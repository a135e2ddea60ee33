"""What the default config adds beside time: ops on the accelerators' path, and memory."""

import os
import weakref

import torch
from torch import nn
from torch.profiler import profile

from benchmarks import torch_loops
from benchmarks.measure import Step, judge, watching
from debug_agent import adapters
from debug_agent.agent import presets

STEPS = 4
"""In which the loop's checks read a few weights once."""


def ops_in(step: Step) -> float:
    """The ops that Python calls in a step, without those that they call in turn."""
    with profile() as profiler:
        for _ in range(STEPS):
            step()
    ops = {event for event in profiler.events() if event.name.startswith("aten::")}
    return sum(op.cpu_parent not in ops for op in ops) / STEPS


def kept_of_dropped_models() -> int:
    """The most MiB that are still alive after each of twelve models of 128 MiB has been dropped."""
    storages: list[weakref.ref[torch.UntypedStorage]] = []
    most = 0
    for _ in range(12):
        model = nn.Sequential(nn.Linear(4096, 4096), nn.Linear(4096, 4096))
        storages += (weakref.ref(weight.untyped_storage()) for weight in model.parameters())
        with torch.no_grad():
            model(torch.randn(2, 4096))
        del model
        most = max(most, sum(kept.nbytes() for ref in storages if (kept := ref()) is not None))
    return most >> 20


def main() -> None:
    with watching() as watch:
        watch(presets.DEFAULT)
        kept = kept_of_dropped_models()
        print(f"\n{kept} MiB of dropped models stay alive; {judge(kept <= 256, 'hold_bytes')}")
        adapters.detach()
        (step := torch_loops.llama())()
        bare_ops = ops_in(step)
        os.environ["DEBUG_AGENT_PORTABLE"] = "1"
        watch(presets.DEFAULT)
        for _ in range(22):  # past the first audits
            step()
        ops = ops_in(step) - bare_ops
        print(
            f"llama gets {ops:.0f} more ops on {bare_ops:.0f}; {judge(ops <= 100, 'at most 100')}"
        )


if __name__ == "__main__":
    main()
