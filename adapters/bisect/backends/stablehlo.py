"""Exports a module to StableHLO with torch_xla, and runs the bytecode."""

from collections.abc import Callable, Sequence

import torch
from torch_xla.stablehlo import StableHLOExportOptions, exported_program_to_stablehlo


def build(
    module: torch.nn.Module, inputs: list[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    options = StableHLOExportOptions(include_human_readable_text=False)
    program = exported_program_to_stablehlo(torch.export.export(module, tuple(inputs)), options)
    return lambda *tensors: [output.cpu() for output in program(*tensors)]
