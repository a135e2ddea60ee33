"""What `diff` returns."""

from dataclasses import dataclass, field
from typing import Literal

Basis = Literal["dumps", "checksums", "statistics"]
Cause = Literal["values", "nonfinite", "shape", "checksum"]


@dataclass(frozen=True)
class Verdict:
    """From statistics, the errors are lower bounds of those that dumps would show."""

    basis: Basis
    cause: Cause | None = None
    """Why the pair is out of tolerance; None if it is within."""
    detail: str = ""
    abs_error: float | None = None
    rel_error: float | None = None
    cosine: float | None = None
    inexact: bool = False
    """Whether the tensors are known not to be the same."""


@dataclass(frozen=True)
class Place:
    """One side's tensor."""

    site: str
    step: int
    rank: int
    attempt: int
    tensor: str
    path: str
    phase: str
    call: int
    dtype: str
    shape: list[int]
    type: str | None
    source: str | None

    def __str__(self) -> str:
        path = f"[{self.path}]" if self.path else ""
        again = " (recomputed)" if self.phase == "recompute" else ""
        call = f", call {self.call}" if self.call else ""
        return f"{self.site} {self.tensor}{path}{again}{call}"


@dataclass(frozen=True)
class Comparison:
    a: Place
    b: Place
    verdict: Verdict
    rtol: float
    atol: float


@dataclass
class Difference:
    first: Comparison | None = None
    around: list[Comparison] = field(default_factory=list)
    """`first` among its neighbours on the same rank and step, in the order of execution."""
    compared: dict[str, int] = field(default_factory=dict)
    """The number of pairs on each basis, up to and including `first`."""
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out, or could not be judged in full."""
