"""Ties a model's parameter to the master copy that an optimizer updates in its place.

Mixed-precision and ZeRO optimizers copy parameters into flat float32 buffers, and each rank keeps a
stretch of them. A parameter's gradient and optimizer state lie at the same place as its copy, in
the master's `grad` and in the optimizer's state for the master. So a library need only say where.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure.shards import Parts

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""An offset and a shape."""


class Stretch(NamedTuple):
    """The elements from `start` to `stop` of a flattened parameter."""

    shape: tuple[int, ...]
    start: int
    stop: int
    is_shard: bool = True
    """Whether all ranks mean one array by the parameter's name, so that their rows may merge."""

    @classmethod
    def whole(cls, weight: Tensor) -> "Stretch":
        return cls(tuple(weight.shape), 0, weight.numel(), is_shard=False)

    def within(self, buffer: Tensor, at: int = 0) -> Parts:
        """Views of a buffer that holds the stretch from its element `at` on."""
        parts, size = Parts(), self.stop - self.start
        with compat.unobserved():
            flat = buffer.detach().reshape(-1)
            if not self.is_shard and 0 < size < math.prod(self.shape):
                return Parts([(flat[at : at + size], None)])
            for offset, shape in boxes(self.shape, self.start, self.stop):
                shard = sdk.Shard(str(flat.device), offset, self.shape, 0)
                view = flat[at : (at := at + math.prod(shape))].view(shape)
                parts.append((view, shard if self.is_shard else None))
        return parts


class Tie(NamedTuple):
    stretch: Stretch
    """What this rank updates. It is empty if other ranks update all of the parameter."""
    master: Tensor | None
    """What the optimizer holds; None if that is the parameter itself, or nothing."""
    at: int = 0
    """Where the stretch begins in the flattened master."""
    is_replicated: bool = False
    """Whether the library keeps the model's parameter equal on all ranks."""
    stored: Callable[[Tensor], Parts] | None = None
    """Finds the values of a parameter that is empty outside its module's call."""


class Tied:
    """The ties at one moment. A parameter that has none stands for itself."""

    def __init__(self, ties: Mapping[int, Tie]) -> None:
        self._ties = ties

    def held_by(self, optimizer: Optimizer) -> set[int]:
        """The ids of the parameters that the optimizer's next `step` updates."""
        held = held_by(optimizer)
        if self._ties:
            held.update([key for key, tie in self._ties.items() if id(tie.master) in held])
        return held

    def served_by(self, optimizers: Iterable[Optimizer]) -> set[int]:
        """The ids of all optimized parameters, even while ZeRO 3 leaves its optimizer empty."""
        mastered = {key for key, tie in self._ties.items() if tie.master is not None}
        return mastered.union(*map(held_by, optimizers))

    def masters(self) -> set[int]:
        return {id(tie.master) for tie in self._ties.values()}

    def has(self, weight: Tensor) -> bool:
        """Whether a library looks after the parameter."""
        return id(weight) in self._ties

    def is_replicated(self, weight: Tensor) -> bool:
        return (tie := self._ties.get(id(weight))) is not None and tie.is_replicated

    def value(self, weight: Tensor) -> Tensor | Parts:
        """The parameter as the model computes with it."""
        tie = self._ties.get(id(weight))
        return tie.stored(weight) if tie and tie.stored else weight

    def master(self, weight: Tensor) -> Tensor | Parts:
        """The parameter as the optimizer updates it."""
        tie = self._ties.get(id(weight))
        if tie is None or tie.master is None:
            return weight
        return tie.stretch.within(tie.master, tie.at)

    def gradient(
        self, weight: Tensor, given: Mapping[int, Tensor] | None = None
    ) -> Tensor | Parts | None:
        """`given` are gradients by the ids of masters, to use in place of the masters' own."""
        tie = self._ties.get(id(weight))
        if tie is None or tie.master is None:
            return weight.grad if given is None else None
        gradient = getattr(tie.master, "decoupled_grad", tie.master.grad)  # if its dtype differs
        gradient = gradient if given is None else given.get(id(tie.master))
        return None if gradient is None else tie.stretch.within(gradient, tie.at)

    def state(self, weight: Tensor, optimizer: Optimizer) -> Iterator[tuple[str, Tensor | Parts]]:
        tie = self._ties.get(id(weight))
        if tie is None or tie.master is None:
            yield from sdk.leaves(optimizer.state.get(weight), Tensor)
        elif tie.stretch.start < tie.stretch.stop:
            for key, tensor in sdk.leaves(optimizer.state.get(tie.master), Tensor):
                if tensor.shape == tie.master.shape:
                    yield key, tie.stretch.within(tensor, tie.at)
                elif tensor.numel() == 1:  # such as Adam's count of steps
                    yield key, tensor


_UNTIED = Tied({})


class Ties:
    def __init__(self) -> None:
        self.changes = 0
        self._tables: sdk.WeakKeys[object, dict[int, Tie]] = sdk.WeakKeys()

    def add(self, owner: object, ties: Iterable[tuple[Tensor, Tie]]) -> None:
        """The ties last as long as `owner`, which must keep the parameters alive."""
        self._tables[owner] = {id(weight): tie for weight, tie in ties}
        self.changes += 1

    def now(self) -> Tied:
        if not self.changes:
            return _UNTIED
        tables = list(self._tables.values())
        return Tied(tables[0] if len(tables) == 1 else ChainMap(*reversed(tables)))


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Cuts a stretch into slices, in order: the rest of a row, whole rows, the start of a row."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for offset, inner in boxes(shape[1:], within, end):
                yield (index, *offset), (1, *inner)
            start += end - within
