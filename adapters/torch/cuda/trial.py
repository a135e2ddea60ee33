"""Checks the kernel against array operations, before it is trusted on a device."""

import math

import torch
from torch import Tensor

from debug_agent.adapters.torch.cuda import launches, memory
from debug_agent.adapters.torch.cuda.ring import Ring
from debug_agent.adapters.torch.cuda.sources import Source
from debug_agent.adapters.torch.measure.device import DeviceQueue, finish
from debug_agent.protos.summary import Summary

NUMEL = 40_000
"""Enough for three thread blocks. The last meets NaN and inf, and so reads carefully."""


def disagreement(ring: Ring, arrays: DeviceQueue) -> str:
    """How the kernel's answer differs, or an empty string. It draws no random number."""
    streams = ring.streams

    def measure_twice() -> list[Tensor]:
        values = torch.arange(NUMEL, dtype=torch.float32, device="cpu").sin().relu()
        values[-2:] = torch.tensor([math.nan, -math.inf], device="cpu")
        streams.upload(values, tensor := torch.empty_like(values, device=streams.device))
        scratch = torch.zeros(memory.SCRATCH_WORDS, dtype=torch.int64, device=streams.device)
        row = torch.zeros_like(scratch[: memory.ROW_WORDS])
        at = ring.addresses(scratch)._replace(ring=row.data_ptr())
        launches.measure(Source.of(tensor, True), at, 0, 1, True, False, None)
        results = row[: memory.SUMMARY_WORDS], *arrays.reduce(tensor, True)
        return [result.to("cpu", non_blocking=True) for result in results]

    row, *parts = (result.numpy() for result in streams.set_up(measure_twice))
    ours, expected = Summary.unpack(row.tobytes()), Summary.unpack(finish(NUMEL, parts))
    for name, own, other in zip(Summary._fields, ours, expected, strict=True):
        if own != other and not (isinstance(own, float) and math.isclose(own, other, rel_tol=1e-4)):
            return f"its {name} is {own}, where array operations give {other}"
    return ""
