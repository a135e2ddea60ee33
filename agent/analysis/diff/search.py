"""Decides what two sides have in common, and has it judged up to the first difference."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from debug_agent.agent.analysis.diff.align import Shift, align, windows
from debug_agent.agent.analysis.diff.judge import Judge
from debug_agent.agent.analysis.diff.names import Shapes, pair_slots, rename
from debug_agent.agent.analysis.diff.results import Difference
from debug_agent.agent.analysis.diff.sides import Side
from debug_agent.agent.analysis.diff.tolerances import Tolerances
from debug_agent.agent.analysis.diff.walk import Walk, some
from debug_agent.agent.config import globs, units
from debug_agent.agent.errors import AgentError
from debug_agent.protos.words import TENSORS


@dataclass(frozen=True)
class Selection:
    """What to compare, in the first side's names and numbers. By default, everything."""

    match: Sequence[str] = ()
    exclude: Sequence[str] = ()
    tensors: Sequence[str] = ()
    steps: str | None = None
    ranks: str | None = None

    def sites(self, names: Collection[str]) -> set[str]:
        try:
            chosen = {name for glob in self.match for name in globs.select(names, glob)}
            refused = {name for glob in self.exclude for name in globs.select(names, glob)}
        except ValueError as error:
            raise AgentError(f"bad pattern: {error}") from None
        return (chosen if self.match else set(names)) - refused

    def slots(self, slots: Shapes) -> Shapes:
        if unknown := set(self.tensors).difference(TENSORS):
            raise AgentError(f"bad --tensor {min(unknown)!r}; choose from {', '.join(TENSORS)}")
        sites = self.sites({slot.site for slot in slots})
        kinds = self.tensors or {slot.tensor for slot in slots}
        return {s: shape for s, shape in slots.items() if s.site in sites and s.tensor in kinds}


def diff(
    a: Side,
    b: Side,
    selection: Selection = Selection(),
    tolerances: Tolerances | None = None,
    *,
    renamings: Sequence[str] = (),
    any_layout: bool = False,
    context: int = 5,
    progress: Callable[[str], None] = lambda _: None,
) -> Difference:
    """Raises AgentError if not one pair of tensors can be compared.

    Args:
        renamings: Rules `FROM=TO` that turn the site names of `a` into those of `b`.
        any_layout: Compare tensors of one size but different shapes by their statistics.
        context: How many neighbours of the first difference to judge, on each side of it.
    """
    if (a.store.url, str(a)) == (b.store.url, str(b)):
        raise AgentError(
            f"both sides are {a}; name two runs, or give --rank-a and --rank-b, "
            "--step-a and --step-b, or --attempt-a and --attempt-b"
        )
    result = Difference()
    all_a, all_b = _slots(a), _slots(b)
    if not (slots_a := selection.slots(all_a)):
        raise AgentError(f"the selection leaves nothing of {a}, which has {some(_sites(all_a))}")
    names = rename(_sites(slots_a), renamings)
    pairs = pair_slots(slots_a, all_b, names)
    if not pairs:
        raise AgentError(
            f"{a} and {b} have no tensor in common. The first has {_sample(slots_a)}; the second "
            f"has {_sample(all_b)}. Probe the same tensors, or translate names with --map FROM=TO"
        )
    theirs, wanted = set(_sites(all_b)), set(names.values())
    result.only_a = [name for name, new in names.items() if new not in theirs]
    result.only_b = [name for name in _sites(selection.slots(all_b)) if name not in wanted]
    paired = set(pairs.values())
    for side, lone in (
        (a, [s for s in slots_a if s not in pairs and names[s.site] in theirs]),
        (b, [s for s in selection.slots(all_b) if s not in paired and s.site in wanted]),
    ):
        if lone:
            listed = some(f"{s.site} {s.tensor}" + (f"[{s.path}]" if s.path else "") for s in lone)
            result.notes.append(f"tensors that only {side} has: {listed}")

    shift = Shift(_shift(a.step, b.step, "step"), _shift(a.rank, b.rank, "rank"))
    (steps_a, ranks_a), (steps_b, ranks_b) = a.extent(), b.extent()
    steps = _common("step", a, b, steps_a, steps_b, shift.step, selection.steps, result)
    ranks = _common("rank", a, b, ranks_a, ranks_b, shift.rank, selection.ranks, result)

    walk = Walk(Judge(a, b, tolerances or Tolerances(), any_layout), result, context, progress)
    for window in windows({n: max(steps_a[n], steps_b[n + shift.step]) for n in steps}):
        progress(f"reading steps {window[0]} to {window[-1]}, of {steps[0]} to {steps[-1]}")
        rows_a = a.tensors(window[0], window[-1])
        rows_b = b.tensors(window[0] + shift.step, window[-1] + shift.step)
        if walk.through(align(rows_a, rows_b, pairs, window, ranks, shift)):
            break
    walk.finish()
    if not result.compared:
        why = "; ".join(result.notes)
        raise AgentError(f"{a} and {b} share sites, but no tensor can be compared: {why}")
    return result


def _slots(side: Side) -> Shapes:
    if not (slots := side.slots()):
        raise AgentError(
            f"{side} has no statistics, checksums or dumps; `debug-agent show --run NAME` lists "
            "a run's steps and ranks, and `debug-agent status` says what each probe does"
        )
    return slots


def _sites(slots: Shapes) -> list[str]:
    return list(dict.fromkeys(slot.site for slot in slots))


def _sample(slots: Shapes) -> str:
    return some(f"{slot.site} ({slot.tensor})" for slot in slots)


def _shift(ours: int | None, theirs: int | None, what: str) -> int:
    if (ours is None) != (theirs is None):
        raise AgentError(f"give both --{what}-a and --{what}-b, or choose with --{what}s")
    return (theirs or 0) - (ours or 0)


def _common(
    what: str,
    a: Side,
    b: Side,
    in_a: Iterable[int],
    in_b: Iterable[int],
    shift: int,
    ranges: str | None,
    result: Difference,
) -> list[int]:
    """The steps, or ranks, that both sides have; the others are noted."""
    try:
        spans = units.parse_ranges("0-" if ranges is None else ranges)
    except ValueError as error:
        raise AgentError(f"bad --{what}s: {error}") from None

    def chosen(numbers: Iterable[int]) -> set[int]:
        return {n for n in numbers if any(x <= n and (y is None or n <= y) for x, y in spans)}

    ours, theirs = chosen(in_a), chosen(n - shift for n in in_b)
    if not ours & theirs:
        raise AgentError(
            f"no {what} to compare: {a} has {some(sorted(in_a))}, and {b} has "
            f"{some(sorted(in_b))}; pair two with --{what}-a and --{what}-b"
        )
    for side, lone in ((a, ours - theirs), (b, theirs - ours)):
        if lone:
            result.notes.append(f"{what}s that only {side} has: {some(sorted(lone))}")
    return sorted(ours & theirs)
