"""One call of a compiled graph: turns the marks that it passes into visits, notes and steps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from debug_agent.adapters.core.notes import check_note, store_note
from debug_agent.adapters.core.probes import Order, Watch
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.bindings import Bindings
from debug_agent.adapters.torch.compiled.marks import Layout, Mark, Operand, Place
from debug_agent.adapters.torch.measure import Measurer
from debug_agent.adapters.torch.outermost import Outermost
from debug_agent.adapters.torch.visits import Range, Visits

MAX_AWAITING = 1 << 16
NO_SPANS = "the modules of a graph that XLA runs as a whole have no spans, and are not named"


class Runs:
    """What all runs share."""

    def __init__(
        self,
        runtime: Runtime,
        bindings: Bindings,
        visits: Visits,
        measurer: Measurer,
        outermost: Outermost,
    ) -> None:
        self.runtime = runtime
        self.bindings = bindings
        self.visits = visits
        self.measurer = measurer
        self.outermost = outermost
        self._awaiting: dict[int, Run] = {}
        self._earlier: dict[int, Run] = {}

    def await_gradients(self, run: "Run", nodes: range) -> None:
        """A backward graph runs as one of the autograd nodes that its forward call has made."""
        if len(self._awaiting) >= MAX_AWAITING:
            self.end_step()
        self._awaiting.update(dict.fromkeys(nodes, run))

    def awaiting_gradients(self) -> "Run | None":
        if not (self._awaiting or self._earlier):
            return None
        node = eager_compat.running_node_number()
        return None if node is None else self._awaiting.get(node) or self._earlier.get(node)

    def end_step(self) -> None:
        """A step may end between a forward pass and its backward pass."""
        self._earlier, self._awaiting = self._awaiting, {}


class Run:
    def __init__(self, runs: Runs, layout: Layout, scope: dict[str, Any]) -> None:
        self.is_live = True
        """False if marks are played after the graph has run, so that times mean nothing."""
        self._runs = runs
        self._runtime = runs.runtime
        self._layout = layout
        self._scope = scope
        self._binding = runs.bindings.find(layout, scope)
        self._untapped = list(reversed(layout.untapped))
        self._numbers: dict[Place, tuple[str, int]] = {}
        self._ranges: dict[Place, Range] = {}
        self._gradients: dict[int, tuple[Order, Site, int]] = {}
        self._first_node = eager_compat.sequence_number()

    def begin(self, inputs: Sequence[Any]) -> None:
        marks = self._layout.marks
        self._catch_up(next((i for i, mark in enumerate(marks) if not mark.leads), len(marks)))
        if self._binding.sites:
            self._runtime.begin_step()
        for index in self._layout.with_inputs:
            mark = self._layout.marks[index]
            for position, argument in mark.inputs.items():
                self.await_gradient(index, position, inputs[argument])

    def end(self, completed: bool) -> None:
        if completed:
            self._catch_up(len(self._layout.marks))
        while self._ranges:
            self._ranges.popitem()[1].close()
        self._scope = {}  # it holds the frame's tensors
        if self._gradients:
            self._runs.await_gradients(
                self, range(self._first_node, eager_compat.sequence_number())
            )

    def needs_tensors(self, index: int) -> bool:
        mark = self._layout.marks[index]
        watch = self._watch(mark)
        return mark.place is None or (watch is not None and mark.tensor_kind in watch.orders)

    def needs_gradient(self, index: int) -> bool:
        return index in self._gradients

    def play(self, index: int, tensors: Sequence[Tensor]) -> None:
        """Called by each tap of each graph, so a shut gate costs as little as it can."""
        mark = self._layout.marks[index]
        if self._untapped and self._untapped[-1] < index:
            self._catch_up(index)
        if mark.place is None or self._ranges or self._watch(mark) or not self._runtime.in_step:
            with self._runtime.guard:
                self._play(index, mark, tensors)

    def await_gradient(self, index: int, position: int, tensor: Tensor) -> None:
        """For a tensor whose gradient is not computed by a traced backward graph."""
        mark = self._layout.marks[index]
        watch = self._watch(mark)
        if watch is not None and mark.gradient_kind in watch.orders and tensor.requires_grad:
            with self._runtime.guard:
                record = partial(self.gradients, marks=[index], positions=[position])
                self._runs.visits.gradients.watch(tensor, record)

    def gradients(self, tensor: Tensor, marks: Sequence[int], positions: Sequence[int]) -> None:
        if self._runtime.closed or not any(map(self.needs_gradient, marks)):
            return
        with self._runtime.guard:
            (tensor,) = _borrowed([tensor])
            for index, position in zip(marks, positions, strict=True):
                if (awaited := self._gradients.get(index)) is not None:
                    (order, site, call), mark = awaited, self._layout.marks[index]
                    kind, path = mark.gradient_kind, mark.paths[position]
                    self._runs.measurer.tensor(order, site, kind, path, "backward", call, tensor)

    def _watch(self, mark: Mark) -> Watch | None:
        site = self._binding.sites.get(mark.place)  # type: ignore[arg-type]
        return None if site is None else site.watch

    def _catch_up(self, index: int) -> None:
        marks = self._layout.marks
        while self._untapped and (next_ := self._untapped[-1]) < index:
            with self._runtime.guard:
                self._play(self._untapped.pop(), marks[next_], ())

    def _play(self, index: int, mark: Mark, tensors: Sequence[Tensor]) -> None:
        runtime, place = self._runtime, mark.place
        if runtime.closed:
            return
        if place is None:
            if not eager_compat.in_backward():
                self._state(mark, [self._value(operand, tensors) for operand in mark.operands])
        elif mark.kind == "model":
            if (member := self._binding.members.get(place)) is not None:
                self._runs.outermost.traced_call(member)
        else:
            runtime.begin_step()
            if mark.kind == "leave" and (opened := self._ranges.pop(place, None)) is not None:
                opened.close()
            if (watch := self._watch(mark)) is not None:
                self._visit(index, mark, place, watch, tensors)

    def _state(self, mark: Mark, values: list[Any]) -> None:
        if mark.kind == "step":
            self._runtime.signal("user", number=_step_number(values[0]))
            return
        for key, value in zip(mark.paths, values, strict=True):
            check_note(key, value)
            store_note(self._runtime, key, value)

    def _visit(
        self, index: int, mark: Mark, place: Place, watch: Watch, tensors: Sequence[Tensor]
    ) -> None:
        site, entering = self._binding.sites[place], mark.kind == "enter"
        if (number := self._numbers.pop(place, None)) is None:
            number = self._runs.visits.number(site)
        phase, call = number
        named = dict(zip(mark.paths, _borrowed(tensors), strict=False))
        if entering:
            self._numbers[place] = number
            self._inputs(site, watch, phase, call, named)
        else:
            extras = tuple(self._value(o, tensors) for o in mark.operands) if tensors else ()
            self._runs.visits.outputs(site, watch, phase, call, named, extras)
        if (order := watch.orders.get(mark.gradient_kind)) is not None:
            self._gradients[index] = order, site, call
        if (watch.trace or watch.name) and (entering or place.type == "inspect"):
            self._open_range(place, site, watch, phase)

    def _inputs(
        self, site: Site, watch: Watch, phase: str, call: int, named: dict[str, Tensor]
    ) -> None:
        """Rules look at inputs later, by when a compiler may have used their memory again."""
        if (order := watch.orders.get("input")) is None:
            return
        if order.hold_bytes:
            with eager_compat.unobserved():
                named = {path: tensor.clone() for path, tensor in named.items()}
            self._runs.visits.inputs(site, watch, phase, call, (), named)
        else:
            self._runs.measurer.nested(order, site, "input", phase, call, named)

    def _open_range(self, place: Place, site: Site, watch: Watch, phase: str) -> None:
        if not self.is_live:
            for state in watch.trace + watch.name:
                state.trouble = NO_SPANS
        elif place.type == "inspect":
            Range(self._runtime, site, watch, phase).close()
        else:
            self._ranges[place] = Range(self._runtime, site, watch, phase)

    def _value(self, operand: Operand, tensors: Sequence[Tensor]) -> Any:
        where, what = operand
        if where == "constant":
            return what
        if where == "frame":
            return compat.evaluate(what, self._scope)
        return tensors[what] if where == "tensor" else tensors[what].item()


def _borrowed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Inductor fills one tensor again and again, so its identity and version say nothing."""
    with eager_compat.unobserved():
        return [tensor.detach() for tensor in tensors]


def _step_number(value: Any) -> int | None:
    if value is not None and not (hasattr(value, "__index__") and 0 <= value < 2**62):
        raise ValueError(f"a step number must be an integer from 0 to {2**62 - 1}, not {value!r}")
    return None if value is None else int(value)
