"""Finds where NaN or inf began among one rank's statistics for one step.

A rule in the training process and `debug-agent why` must give the same answer, so both ask here.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

ROOT = "<root>"
LOSS = "loss"
GRAD_SCALE = "grad_scale"
"""The notes that bear on the judgement."""

Key = tuple[str, str, str]

_NO_COUNTS = bytes(16)
_GRADIENTS = ("grad", "input_grad", "weight_grad")


class Reading(NamedTuple):
    """One row of `stats`."""

    seq: int
    site: str
    tensor: str
    path: str
    phase: str
    call: int
    numel: int
    nan: int
    inf: int
    zeros: int

    @property
    def key(self) -> Key:
        return self.site, self.tensor, self.path

    @property
    def bad(self) -> bool:
        return bool(self.nan or self.inf)

    @property
    def counts(self) -> tuple[int, ...]:
        return self[-4:]


class Fault(NamedTuple):
    site: str
    """Where it began. That may be around, or just before, the place where it was first seen."""
    seen: Reading
    inputs_finite: bool | None
    """For a backward fault, whether the gradient was when it reached the site. None if unknown."""
    position: int
    """How far into the step it was seen, comparable between ranks that run the same program."""

    @property
    def kind(self) -> str:
        return "nan" if self.seen.nan else "inf"


def is_nonfinite(packed: bytes) -> bool:
    """Whether a packed `Summary` counts any NaN or inf, without unpacking it."""
    return packed[8:24] != _NO_COUNTS


def is_inside(site: str, outer: str) -> bool:
    return site != outer and (outer == ROOT or site.startswith((outer + ".", outer + ":")))


def first_fault(
    readings: Sequence[Reading],
    notes: dict[str, float],
    benign: Collection[Key] = (),
    points: Collection[str] = (),
) -> Fault | None:
    """`benign` held inf in steps that ended well; `points` are the `inspect` sites."""
    rows = sorted(row for row in readings if row.phase != "recompute")
    if (
        notes.get(GRAD_SCALE, 0) >= 1
    ):  # the scaler skips such a step; below 1, scaling is not to blame
        rows = [row for row in rows if not (row.tensor in _GRADIENTS and row.bad)]
    suspects = _unexplained(rows, benign)
    if not suspects or _ended_well(rows, suspects, notes.get(LOSS)):
        return None
    # An inf that came in from outside may be a mask, and weights are only read after the fact.
    seen = min(suspects, key=lambda row: (_is_given_inf(row, rows), _is_update(row), row.seq))
    position = sum(row.seq < seen.seq and not row.tensor.startswith("input") for row in rows)
    if seen.tensor in ("grad", "input_grad"):
        site, finite = _blame_backward(rows, seen, points)
    elif seen.tensor == "input":
        site = _enclosing(rows, seen.site) or seen.site
        finite = _all_finite(rows, suspects, site, "input")
    else:
        cause = {"output": "input", "weight_grad": "grad"}.get(seen.tensor, "weight_grad")
        site, finite = seen.site, _all_finite(rows, suspects, seen.site, cause)
    return Fault(site, seen, finite, position)


def _is_update(row: Reading) -> bool:
    return row.phase == "backward" and row.tensor not in _GRADIENTS


def _is_activation_with_inf_alone(row: Reading) -> bool:
    return row.tensor in ("input", "output") and not row.nan


def _is_given_inf(row: Reading, rows: Sequence[Reading]) -> bool:
    return row.tensor == "input" and not row.nan and _enclosing(rows, row.site) is None


def _unexplained(rows: Sequence[Reading], benign: Collection[Key]) -> list[Reading]:
    """The bad rows, less every inf that behaves like a mask: it goes in, and nothing comes out."""
    outputs = [row for row in rows if row.tensor == "output"]
    spoilt = {(row.site, row.call) for row in outputs if row.bad}
    clean = [row for row in outputs if (row.site, row.call) not in spoilt]
    survived = {(row.site, row.call) for row in clean}
    masks = {
        row.counts
        for row in rows
        if row.inf
        and _is_activation_with_inf_alone(row)
        and (
            row.key in benign
            or "mask" in f"{row.site.rpartition('.')[2]} {row.path}".lower()
            or (row.tensor == "input" and (row.site, row.call) in survived)
        )
    }

    def is_absorbed(row: Reading) -> bool:
        return any(later.seq > row.seq and is_inside(row.site, later.site) for later in clean)

    return [
        row
        for row in rows
        if row.bad
        and not (_is_activation_with_inf_alone(row) and (row.counts in masks or is_absorbed(row)))
    ]


def _ended_well(rows: Sequence[Reading], suspects: Sequence[Reading], loss: float | None) -> bool:
    if not all(map(_is_activation_with_inf_alone, suspects)):
        return False
    if loss is not None:
        return math.isfinite(loss)
    last = suspects[-1]
    later = [row for row in rows if row.seq > last.seq and row.tensor in ("output", "grad")]
    for row in later:
        if (row.site, row.tensor, row.path, row.call) == (last.site, "grad", last.path, last.call):
            return row.zeros >= last.inf  # masked logits get no gradient
    return any(not row.bad for row in later)


def _enclosing(rows: Sequence[Reading], site: str) -> str | None:
    return _innermost({row.site for row in rows if is_inside(site, row.site)})


def _innermost(sites: Collection[str]) -> str | None:
    return max(
        sites, key=lambda name: (name != ROOT, name.count(".") + name.count(":")), default=None
    )


def _all_finite(
    rows: Sequence[Reading], suspects: Sequence[Reading], site: str, tensor: str
) -> bool | None:
    first = next((row for row in suspects if row.site == site and row.tensor != tensor), None)
    own = [
        row
        for row in rows
        if (row.site, row.tensor) == (site, tensor)
        and (first is None or tensor != "input" or row.call == first.call)
    ]
    return not set(own).intersection(suspects) if own else None


def _blame_backward(
    rows: Sequence[Reading], seen: Reading, points: Collection[str]
) -> tuple[str, bool | None]:
    """A bad gradient was made by whatever used that tensor, not by the site that gave it."""
    gradients = [row for row in rows if row.tensor in ("grad", "input_grad")]
    at = gradients.index(seen)
    finite = [row for row in gradients[:at] if row.tensor == "grad"]
    same = []  # the one tensor, as each site that took or gave it has seen it
    for row in gradients[at:]:
        if row.counts != seen.counts:
            break
        same.append(row)
    passed = {(row.site, row.call) for row in finite}
    spoilt = {(row.site, row.call) for row in same if row.tensor == "grad"}
    users = [
        r.site for r in same if r.tensor == "input_grad" and (r.site, r.call) in passed - spoilt
    ]
    if user := _innermost(users):
        return user, True
    if any(row.tensor == "input_grad" for row in gradients):
        around = _enclosing(finite, seen.site)
        return around or seen.site, around is not None
    if not finite or finite[-1].site in points:
        return seen.site, False
    # Sites that return the same tensor report it from the inside out; the first of them made it.
    first = len(finite) - 1
    while first and is_inside(finite[first - 1].site, finite[-1].site):
        first -= 1
    return finite[first].site, True
