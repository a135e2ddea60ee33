"""Follows each NaN and inf of a replay from the op that made it.

The first op with a bad result is often innocent: it fills a mask, or its result is dropped by a
`where`. So each bad tensor remembers its origin, and only the origins of the results count.
"""

import math
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.model_calls import Call
from debug_agent.adapters.torch.diagnose.replay.values import describe, is_bad, summary_of
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.modules.ops import user_frames

_UNINITIALISED = ("aten.empty", "aten.new_empty", "aten.resize")
_COLLECTIVES = ("c10d.", "_c10d_functional", "fsdp.")


class Refused(Exception):
    """The replay would do something that the program could notice."""


class Place(NamedTuple):
    op: str
    frames: list[str]
    calls: tuple[Call, ...]
    """The modules that were running, outermost first."""


class Origin(NamedTuple):
    order: int
    place: Place
    phase: str
    operands: str
    was_given: bool = False
    is_constant: bool = False
    """An inf that the program wrote on purpose, or passed in: most likely a mask."""


class Origins(compat.TorchDispatchMode):
    def __init__(self, entry: FrameType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._entry = entry
        self._order = 0
        self._origins: sdk.WeakKeys[Any, Origin] = sdk.WeakKeys()
        """By storage, which views share."""
        self._own: sdk.WeakKeys[Any, None] = sdk.WeakKeys()
        self._places: dict[int | None, Place] = {}
        """By the number of the autograd node that the op made."""

    def allow_writes(self, tensor: Tensor) -> Tensor:
        if tensors.can_copy(tensor):
            self._own[tensor.untyped_storage()] = None
        return tensor

    def first(self, results: Sequence[Tensor]) -> Origin | None:
        """The origin of the bad values in `results`. A NaN's comes before an inf's."""
        found = ((summary_of(x), self._origins.get(x.untyped_storage())) for x in results)
        bad = [(not summary.nan, origin) for summary, origin in found if is_bad(summary) and origin]
        return min(bad, key=lambda pair: (pair[0], pair[1].order))[1] if bad else None

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, compat.op_name(func)
        if name.startswith(_COLLECTIVES):
            raise Refused("the model runs a collective")
        given = _tensors((args, kwargs))
        if any(x.untyped_storage() not in self._own for x in _written(func, args, kwargs)):
            raise Refused(f"its {name} writes to a tensor that was not copied")
        place, phase = self._place(name)
        before = [(summary_of(x), x) for x in given]
        operands = describe(given) if _written(func, args, kwargs) else ""  # it is about to change
        result = func(*args, **kwargs)
        storages = {id(x.untyped_storage()) for x in given}
        for tensor in _tensors(result):
            is_new = id(tensor.untyped_storage()) not in storages
            if is_new:
                self.allow_writes(tensor)
            if func.is_view or name.startswith(_UNINITIALISED):
                continue
            if is_bad(found := summary_of(tensor)):
                self._order += 1
                own = Origin(self._order, place, phase, operands or describe(given))
                has_constant = any(type(x) is float and not math.isfinite(x) for x in args)
                origin = self._blame(own._replace(is_constant=has_constant), found.nan, before)
                self._origins[tensor.untyped_storage()] = origin
        return result

    def _blame(self, own: Origin, nan: int, operands: list[tuple[Any, Tensor]]) -> Origin:
        inherited = []
        for summary, tensor in operands:
            if is_bad(summary):
                outside = own._replace(was_given=True, is_constant=not summary.nan)
                inherited.append(
                    (summary.nan, self._origins.get(tensor.untyped_storage(), outside))
                )
        inherited.sort(key=lambda pair: (not pair[0], pair[1].is_constant, pair[1].order))
        if not inherited:
            return own
        had_nan, origin = inherited[0]
        # An op that turns a mask into NaN is at fault, not the mask.
        return (
            own._replace(is_constant=False)
            if nan and not had_nan and origin.is_constant
            else origin
        )

    def _place(self, op: str) -> tuple[Place, str]:
        """An op of the backward pass is put where the forward op that it differentiates was."""
        frames = user_frames(below=self._entry)
        here = Place(op, frames, tuple(self.calls))
        if not compat.in_backward() or self.calls:  # or a checkpoint is being recomputed
            self._places.setdefault(compat.sequence_number() - 1, here)
            return here, "forward"
        forward = self._places.get(compat.running_node_number(), here)
        # The backward of a custom Function has lines of its own.
        return (here._replace(calls=forward.calls) if frames else forward), "backward"


def _tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in sdk.leaves(value, Tensor) if tensors.can_copy(tensor)]


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    declared, values = compat.arguments_of(func), compat.named_arguments(func, args, kwargs)
    return _tensors(
        [values.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
    )
