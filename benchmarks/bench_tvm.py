"""What taps and an instrumented VM cost a TVM model, off and on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import tvm
from torch import nn
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program

from benchmarks.measure import compare, watching
from debug_agent import adapters
from debug_agent.adapters.tvm import instrument_module, instrument_vm
from tests.harness import Watch

NOT_NOW = '[probe.later]\nmatch = "**"\nsteps = "1000000-"'
EVERY_SITE = '[probe.all]\nmatch = "**"'
TAPS_OFF, KERNELS_OFF = "instrument_module, taps off", "instrument_vm, kernels off"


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

    @contextmanager
    def variant(
        executable: tvm.runtime.Executable, config: str | None, kernels: bool = False
    ) -> Iterator[Callable[[], object]]:
        vm = relax.VirtualMachine(executable, tvm.cpu())
        if config is not None:
            watch(config)
        yield partial((instrument_vm(vm) if kernels else vm)["main"], argument)
        adapters.detach()

    variants = {
        "no debug-agent": partial(variant, plain, None),
        TAPS_OFF: partial(variant, tapped, NOT_NOW),
        KERNELS_OFF: partial(variant, plain, NOT_NOW, kernels=True),
        "instrument_module, stats on every module": partial(variant, tapped, EVERY_SITE),
        "instrument_vm, stats on every kernel": partial(variant, plain, EVERY_SITE, kernels=True),
    }
    title = f"TVM, 6 fused MLP blocks of width {width}, {rows} rows"
    compare(title, variants, rounds=20 if targets else 10, calls=calls, warm_up=2, targets=targets)


def main() -> None:
    torch.manual_seed(0)
    with watching() as watch:
        targets = {TAPS_OFF: 1.02, KERNELS_OFF: 1.02}
        measure(watch, 384, 8, 2, targets)  # the width of a small sentence encoder
        measure(watch, 128, 16, 5, targets)
        measure(watch, 8, 1, 200, {})  # next to no work, which shows the fixed cost of a call


if __name__ == "__main__":
    main()
