"""Imports a module into Relax, builds it for this CPU with fusion on, and runs it in the VM."""

from collections.abc import Callable, Sequence

import torch
import tvm
from torch.utils.dlpack import from_dlpack
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program


def build(
    module: torch.nn.Module, inputs: list[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    mod = from_exported_program(torch.export.export(module, tuple(inputs)))
    target = tvm.target.Target("llvm")
    executable = tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))
    vm = relax.VirtualMachine(executable, tvm.cpu())

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        dense = (t.cpu().clone(memory_format=torch.contiguous_format) for t in tensors)
        outputs = vm["main"](*map(tvm.runtime.from_dlpack, dense))
        return [from_dlpack(output).clone() for output in outputs]

    return run
