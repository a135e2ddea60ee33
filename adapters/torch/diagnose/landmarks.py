"""The few tensors of a model that the sentinel reads in every step.

A NaN of the backward pass reaches the gradients of all parameters that lie before it, so the small
parameters stand for the rest, and the first bad one in backward order tells the layer.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter, call
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.modules.hooks import Hook
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.training.events import Subscriber

MAX_VECTOR = 1 << 14
"""The size of the largest bias or norm's weight that counts as small."""
MAX_MATRIX, MAX_MATRICES = 1 << 12, 8
"""The same for other shapes. Few are taken, since on a device each costs an op."""
MAX_WEIGHTS = 4
_PLAIN = frozenset({Tensor, nn.Parameter, type(None)})
_GRAD, _IS_LEAF = attrgetter("grad"), attrgetter("is_leaf")


class Place(NamedTuple):
    site: sdk.Site
    path: str


class _Small(NamedTuple):
    """A parameter is looked up each time: FSDP swaps it, and `swap_tensors` refuses a weakref."""

    module: Callable[[], nn.Module | None]
    name: str


class SmallParameters(Subscriber):
    """In backward order. If a model's first parameter is large, its first column comes last."""

    def __init__(self, models: Models, audits: sdk.Audits) -> None:
        self.places: list[Place] = []
        self._models = models
        self._audits = audits
        self._modules: list[Callable[[], nn.Module | None]] = []
        self._names: list[str] = []
        self._columns: list[int] = []
        self._key: tuple[int, ...] | None = None

    def step_ended(self) -> None:
        if self._audits.is_on:  # a parameter may have been unfrozen, which nothing announces
            self._key = None

    def gradients(self) -> list[Tensor | None]:
        weights = self._look_up()
        # The `grad` of a weight that is no leaf, as under `functional_call`, would warn.
        return self._readable(list(map(_GRAD, weights))) if all(map(_IS_LEAF, weights)) else []

    def weights(self) -> list[Tensor | None]:
        """Only the first few: an update that makes a NaN rarely spares many parameters, and the
        next loss shows it anyway."""
        values = self._readable(list(self._look_up(MAX_WEIGHTS)))
        return [x if x is not None and tensors.has_values(x) else None for x in values]

    def _look_up(self, most: int | None = None) -> list[Tensor]:
        """It loops in native code, through `map`."""
        models = self._models
        if (
            key := (models.names_version, models.parameter_changes, len(models.members))
        ) != self._key:
            self._key, found = key, list(self._choose())[::-1]
            self._modules, self._names = [s.module for s, _ in found], [s.name for s, _ in found]
            self.places = [place for _, place in found]
            self._columns = [n for n, (small, at) in enumerate(found) if at.path != small.name]
        weights = compat.look_up_parameters(map(call, self._modules[:most]), self._names)
        if weights is None:  # a module or a parameter is gone
            self._key, self._columns = None, []
        return weights or []

    def _readable(self, values: list[Tensor | None]) -> list[Tensor | None]:
        """Puts a local shard in place of a DTensor, and a column in place of a large tensor."""
        if not _PLAIN.issuperset(map(type, values)):
            values = [x if type(x) in _PLAIN else compat.local_tensor(x) for x in values]
        for at in self._columns:
            if at < len(values) and (whole := values[at]) is not None:
                with compat.unobserved():
                    is_usable = tensors.can_copy(whole) and whole.numel()
                    first: Any = (slice(MAX_VECTOR), *[0] * (whole.dim() - 1))
                    values[at] = whole[first].contiguous() if is_usable else None
        return values

    def _choose(self) -> Iterator[tuple[_Small, Place]]:
        members = sorted(self._models.living_members(), key=lambda pair: pair[0].call_order)
        seen: set[int] = set()
        matrices = 0
        for member, module in members:
            for name, weight in compat.parameters_of(module).items():
                if id(weight) in seen or not _is_readable(weight):
                    continue
                is_first = id(member.model) not in seen
                seen.update((id(weight), id(member.model)))
                if weight.dim() > 1:
                    is_small = weight.numel() <= MAX_MATRIX and matrices < MAX_MATRICES
                    matrices += is_small
                else:
                    is_small = weight.numel() <= MAX_VECTOR
                if is_small or is_first:
                    path = name if is_small else f"{name}[:, 0]"
                    yield _Small(member.module, name), Place(member.hooks.site, path)


def _is_readable(weight: Tensor | None) -> bool:
    """Beside a `main_grad`, as Megatron keeps, `grad` can be uninitialised memory."""
    if weight is None or nn.parameter.is_lazy(weight) or hasattr(weight, "main_grad"):
        return False
    return weight.requires_grad and weight.is_floating_point() and not tensors.is_xla(weight)


class Blocks:
    """A model with sharded weights cannot be replayed. So each of its outermost repeated blocks
    gets one reduction, `amax`, which passes a NaN on and so names the block."""

    def __init__(self, guard: sdk.Guard, models: Models) -> None:
        self.is_wanted = False
        self._guard = guard
        self._models = models
        self._hooks: sdk.WeakKeys[nn.Module, list[Hook]] = sdk.WeakKeys()
        self.maxima: list[tuple[Place, Tensor]] = []

    def watch(self, model: nn.Module) -> None:
        if model not in self._hooks:
            found = _repeated_blocks(model) if compat.is_sharded(model) else ()
            blocks = [block for block in found if not self._models.is_guarded(block)]
            self._hooks[model] = [Hook(b, self._left, before=False, always=False) for b in blocks]

    def take(self) -> list[tuple[Place, Tensor]]:
        maxima, self.maxima = self.maxima, []
        return maxima

    def close(self) -> None:
        for hooks in self._hooks.pop_values():
            for hook in hooks:
                hook.remove()

    def _left(self, block: nn.Module, _args: object, output: object) -> None:
        if torch.compiler.is_compiling() or compat.is_fx_tracing() or not self.is_wanted:
            return
        with self._guard:
            site = self._models.site_of(compat.unwrap(block))
            if site is not None and not compat.in_backward():
                self.maxima += maxima_of(site, output)[:1]


def maxima_of(site: sdk.Site, output: object) -> list[tuple[Place, Tensor]]:
    """The largest value of each of the floating-point tensors in a module's output."""
    found = []
    for path, whole in sdk.leaves(output, Tensor):
        part = whole if type(whole) is Tensor else compat.local_tensor(whole)
        if part is None or not tensors.can_copy(part) or tensors.is_xla(part):
            continue
        if part.is_floating_point() and part.itemsize > 1 and part.numel():
            with compat.unobserved():
                found.append((Place(site, f"{path}.max()".lstrip(".")), part.amax()))
    return found


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    children = list(module.children())
    kinds = [type(compat.unwrap(child)) for child in children]
    for child, kind in zip(children, kinds, strict=True):
        if kinds.count(kind) > 1 and next(child.parameters(), None) is not None:
            yield child
        else:
            yield from _repeated_blocks(child)
