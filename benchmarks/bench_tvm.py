"""What taps and an instrumented VM cost a TVM model, off and on."""

from functools import partial

import torch
import tvm
from torch import nn
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from benchmarks.measure import compare, ready, watching
from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_module, instrument_vm
from tests.harness import Watch

NOT_NOW = '[probe.later]\nmatch = "**"\nsteps = "1000000-"'
EVERY_SITE = '[probe.all]\nmatch = "**"'
TAPS, KERNELS = "instrument_module", "instrument_vm"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.act(self.up(self.norm(x))))


def build(mod: tvm.IRModule) -> tvm.runtime.Executable:
    """With fusion, which is what a tap could cost."""
    return tvm.compile(relax.get_pipeline("zero")(mod), "llvm")


def measure(watch: Watch, width: int, rows: int, calls: int, targets: dict[str, float]) -> None:
    adapters.detach()
    model, x = nn.Sequential(*(Block(width) for _ in range(6))).eval(), torch.randn(rows, width)
    mod = from_exported_program(torch.export.export(model, (x,)))
    plain, tapped = build(mod), build(instrument_module(mod))
    argument = tvm.runtime.tensor(x.numpy())

    def machine(executable: tvm.runtime.Executable) -> relax.VirtualMachine:
        return relax.VirtualMachine(executable, tvm.cpu())

    bare = machine(plain)  # made before `attach`, so that it is left alone
    watch(NOT_NOW)
    machines = {"bare": bare, TAPS: machine(tapped), KERNELS: instrument_vm(machine(plain))}
    steps = {name: partial(vm["main"], argument) for name, vm in machines.items()}
    for state, config in ("off", NOT_NOW), ("statistics at every site", EVERY_SITE):
        watch.edit(config)
        for step in [*steps.values()] * 2:
            step()
        assert bool(watch.stats()) == (config == EVERY_SITE)
        title = f"TVM, 6 fused MLP blocks of width {width}, {rows} rows: {state}"
        judged = targets if config == NOT_NOW else {}
        compare(title, ready(steps), rounds=50, calls=calls, warm_up=None, targets=judged)


def main() -> None:
    torch.manual_seed(0)
    with watching() as watch:
        targets = {TAPS: 1.02, KERNELS: 1.02}
        measure(watch, 384, 8, 1, targets)  # the width of a small sentence encoder
        measure(watch, 128, 16, 1, targets)
        measure(watch, 8, 1, 50, {})  # next to no work, which shows the fixed cost of a call


if __name__ == "__main__":
    main()
