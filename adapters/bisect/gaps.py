"""How far a backend's tensor is from the reference's, and how far it may be."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from debug_agent.protos.tolerances import Tolerances


class Norms(NamedTuple):
    """The peak catches a single wrong value; the root mean square, a small error in many values."""

    peak: float
    rms: float


class Gap(NamedTuple):
    """The error is infinite if the shapes differ, or if NaN and inf are in different places."""

    error: Norms
    size: Norms
    detail: str

    @property
    def relative(self) -> float:
        return max(e / s if s else e for e, s in zip(self.error, self.size, strict=True))

    def exceeds(self, limit: Norms) -> bool:
        return self.error.peak > limit.peak or self.error.rms > limit.rms


def allowed(tolerances: Tolerances, dtype: torch.dtype, size: Norms) -> Norms:
    """The error allowed in a tensor of this dtype and size."""
    name = str(dtype).removeprefix("torch.")
    rtol, atol = tolerances.between(name, name)
    return Norms(atol + rtol * size.peak, atol + rtol * size.rms)


def measure(expected: Tensor, actual: Tensor) -> Gap:
    unbounded = Norms(math.inf, math.inf), Norms(1.0, 1.0)
    if expected.shape != actual.shape:
        return Gap(*unbounded, f"the shape is {list(actual.shape)}, not {list(expected.shape)}")
    expected, actual = expected.detach().cpu(), actual.detach().cpu()

    def at(scores: Tensor) -> str:
        index = torch.unravel_index(scores.argmax(), expected.shape) if expected.dim() else ()
        return (
            f"{actual[index].item():.9g}, not {expected[index].item():.9g}, at {[*map(int, index)]}"
        )

    wide = torch.complex128 if expected.is_complex() or actual.is_complex() else torch.float64
    x, y = expected.to(wide), actual.to(wide)
    equal, special = x == y, ~(x.isfinite() & y.isfinite())
    if (clash := special & ~(equal | (x.isnan() & y.isnan()))).any():
        return Gap(*unbounded, f"NaN or inf disagree; the backend has {at(clash.byte())}")
    # An additive mask's fill value would dwarf every other in both norms.
    ignored = special | (equal & (x.real <= (-6e4 if expected.dtype == torch.float16 else -1e9)))
    x, y = x.masked_fill(ignored, 0), y.masked_fill(ignored, 0)
    errors = (x - y).abs()
    if expected.dtype == actual.dtype == torch.int64:  # float64 cannot tell large ones apart
        errors = errors.maximum(expected != actual)
    size = Norms(*map(max, _norms(x.abs()), _norms(y.abs())))
    return Gap(_norms(errors), size, f"the backend has {at(errors)}" if errors.any() else "")


def _norms(magnitudes: Tensor) -> Norms:
    peak = float(magnitudes.max()) if magnitudes.numel() else 0.0
    if not 0 < peak < math.inf:
        return Norms(peak, peak)
    return Norms(peak, peak * float((magnitudes / peak).square().mean().sqrt()))
