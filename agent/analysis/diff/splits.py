"""Compares many ranks with a single one, where each rank holds a part of a plain tensor.

Data parallelism cuts activations along the batch, and tensor parallelism along another axis. Unlike
the shards of a DTensor or a JAX array, such parts do not say where they belong.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from debug_agent.agent.analysis.diff.arrays import summarize
from debug_agent.agent.analysis.diff.names import Shapes
from debug_agent.agent.analysis.diff.sides import (
    ACTIVATIONS,
    GRADIENTS,
    Array,
    Row,
    Side,
    Split,
    TensorId,
)

Pairs = Mapping[TensorId, TensorId]


def join(
    many: Side,
    parts: Shapes,
    one: Side,
    wholes: Shapes,
    ranks: Collection[int],
    pairs: Pairs,
    notes: list[str],
) -> tuple[Side, dict[TensorId, TensorId]]:
    """Returns the side `many` with its ranks' parts joined, and the pairs that can then be compared
    with the single-rank side `one`. What was joined or left out is added to `notes`."""
    axes = {
        slot: axis
        for slot, other in pairs.items()
        if slot.tensor in ACTIVATIONS
        and (axis := _cut_axis(parts[slot], wholes[other], len(ranks))) is not None
    }
    if not axes:
        return many, dict(pairs)
    notes.append(f"{len(axes)} tensors were joined from the parts on {len(ranks)} ranks of {many}")
    own = [slot for slot in pairs if slot not in axes and _sums_the_batch(slot, parts[slot])]
    if own and 0 in axes.values():
        notes.append(
            f"{len(own)} tensors, the first at {own[0].site}, were left out: each rank reduces "
            "only its own part of the batch into a loss, or a broadcast tensor's gradient"
        )
        pairs = {slot: other for slot, other in pairs.items() if slot not in own}
    split = Split(sorted(ranks), axes)
    gradients = {s: pairs[s] for s, axis in axes.items() if axis == 0 and s.tensor in GRADIENTS}
    if gradients and _size_ratio(replace(many, split=split), one, gradients) > len(ranks) ** 0.5:
        split = split._replace(divided=frozenset(gradients))
        notes.append(
            f"the activations' gradients in {many} were divided by {len(ranks)}, as each rank's "
            "loss is a mean over its own part of the batch"
        )
    return replace(many, split=split), dict(pairs)


def orders(side: Side, row: Row, joined: Array) -> Iterator[Array]:
    """The orders in which the single device may hold the ranks' rows: in blocks, or interleaved."""
    yield joined
    if side.split and side.split.axes.get(TensorId.of(row)) == 0:
        count = len(side.split.ranks)
        blocks = joined.reshape(count, len(joined) // count, *joined.shape[1:])
        yield blocks.swapaxes(0, 1).reshape(joined.shape)


def _size_ratio(many: Side, one: Side, gradients: Pairs) -> float:
    """How much larger the first gradient is on many ranks. It is measured once, so that a later
    gradient that is wrong by the number of ranks is still a finding."""
    shift = (one.step or 0) - (many.step or 0)
    steps = _gradient_steps(many) & {step - shift for step in _gradient_steps(one)}
    for step in sorted(steps)[:1]:
        rows = one.tensors(step + shift, step + shift, gradients.values()).to_pylist()
        wholes = {(TensorId.of(row), row["call"]): row for row in rows}
        for row in many.tensors(step, step, gradients).sort_by("seq").to_pylist():
            whole = wholes.get((gradients[TensorId.of(row)], row["call"]))
            if whole and (ours := _l2(many, row)) > 0 and (theirs := _l2(one, whole)) > 0:
                return ours / theirs
    return 1


def _gradient_steps(side: Side) -> set[int]:
    sql = f"""
        SELECT DISTINCT step FROM (FROM stats UNION ALL BY NAME FROM dumps)
        WHERE {side.condition()} AND list_contains(?, tensor)
    """
    return set(side.query(sql, [list(GRADIENTS)])["step"].to_pylist())


def _l2(side: Side, row: Row) -> float:
    if row["measured"]:
        return float(row["l2"] or 0)
    dump = side.load(row)
    return 0 if dump is None else summarize(dump)["l2"]


def _cut_axis(part: list[int], whole: list[int], count: int) -> int | None:
    for axis, size in enumerate(part):
        if size > 0 and [*part[:axis], size * count, *part[axis + 1 :]] == whole:
            return axis
    return None


def _sums_the_batch(slot: TensorId, shape: list[int]) -> bool:
    return slot.tensor in GRADIENTS or (slot.tensor in ACTIVATIONS and not shape)
