"""Numbers a site's calls within a step, alike on every device and in every process."""

import weakref
from collections import Counter, defaultdict

from debug_agent.adapters.core.clock import Moment
from debug_agent.adapters.jax.program import Point
from debug_agent.adapters.jax.taps import Visit


class _Runs:
    """The times that one traced call has run in this step."""

    def __init__(self) -> None:
        self.numbers: defaultdict[str, list[int]] = defaultdict(list)
        self.made: Counter[tuple[object, ...]] = Counter()
        self.forward: Counter[int] = Counter()
        self.unpaired: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
        self.noticed: Counter[tuple[object, ...]] = Counter()


class Calls:
    def __init__(self) -> None:
        self._step: object = None
        self._runs: weakref.WeakKeyDictionary[Visit, dict[str, _Runs]] = weakref.WeakKeyDictionary()

    def number(self, moment: Moment, point: Point, device: int) -> int:
        """Give it each device's readings in the order in which they were made."""
        if self._step is not moment.calls:
            self._step = moment.calls
            self._runs.clear()
        tap, name = point.tap, point.site.name
        by_site = self._runs.setdefault(tap.visit, {})
        runs = by_site.get(name) or by_site.setdefault(name, _Runs())
        key = (device, tap.phase, tap.tensor, tap.path)
        if tap.phase != "forward":
            # The backward pass undoes the latest call first.
            waiting, forward = runs.unpaired[key], runs.forward[device]
            waiting += runs.numbers["forward"][runs.noticed[key] : forward]
            runs.noticed[key] = forward
            if waiting:
                return waiting.pop()
        count, numbers = runs.made[key], runs.numbers[tap.phase]
        runs.made[key] += 1
        if count == len(numbers):
            numbers.append(moment.next_call(name))
        if tap.phase == "forward":
            runs.forward[device] = max(runs.forward[device], count + 1)
        return numbers[count]
