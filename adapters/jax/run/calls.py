"""Numbers a site's calls within a step, alike on every device and in every process."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from debug_agent.adapters.jax.analyze import reductions
from debug_agent.adapters.jax.lower.program import Point
from debug_agent.adapters.jax.trace.taps import NOTE, PARAMETER_TENSORS, Visit
from debug_agent.adapters.sdk import StepRef, WeakKeys, increment


class _Repeats:
    """How often one traced call of one site has run in this step, as in a loop."""

    def __init__(self) -> None:
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        """By phase, the call number of each repeat. All its tensors and devices share that."""
        self.forward: defaultdict[int, list[int]] = defaultdict(list)
        """By device, the numbers of the forward repeats that it has shown so far."""


class Calls:
    def __init__(self) -> None:
        self._step: object = None
        self._known: WeakKeys[Visit, dict[object, Any]]
        self._known = WeakKeys()

    def numbers(self, ref: StepRef, point: Point, device: int) -> Iterator[int]:
        """The call numbers of one tap's readings on one device. Take them in program order."""
        tap, name = point.tap, point.site.name
        if tap.tensor in ("extra", NOTE):
            return itertools.repeat(0)
        # These count the layers of a `scan`, apart from the site's calls.
        if tap.tensor in PARAMETER_TENSORS or tap.tensor in reductions.KINDS:
            own = name, device, tap.phase, tap.tensor, tap.path
            return (increment(ref.calls, own, 1) for _ in itertools.count())
        if self._step is not ref.calls:
            self._step = ref.calls
            self._known.clear()
        known = self._known.setdefault(tap.visit, {})
        key = name, device, tap.phase, tap.tensor, tap.path
        if key not in known:
            repeats = known.get(name) or known.setdefault(name, _Repeats())
            numbers, forward = repeats.numbers[tap.phase], repeats.forward[device]
            counting = _forward if tap.phase == "forward" else _backward
            known[key] = counting(ref.calls, name, numbers, forward)
        counter: Iterator[int] = known[key]
        return counter


def _forward(
    calls: dict[object, int], site: str, numbers: list[int], shown: list[int]
) -> Iterator[int]:
    for repeat in itertools.count():
        if repeat == len(numbers):
            numbers.append(increment(calls, site, 1))
        if repeat == len(shown):
            shown.append(numbers[repeat])
        yield numbers[repeat]


def _backward(
    calls: dict[object, int], site: str, numbers: list[int], forward: list[int]
) -> Iterator[int]:
    """Gradients take the forward calls' numbers, latest first, and new numbers after those."""
    unpaired: list[int] = []
    noticed, new_numbers = 0, _forward(calls, site, numbers, [])
    while True:
        unpaired += forward[noticed : (noticed := len(forward))]
        yield unpaired.pop() if unpaired else next(new_numbers)
