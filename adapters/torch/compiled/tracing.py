"""Marks the sites of one graph while Dynamo traces it. It adds no guard for a module."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Literal

from torch import fx, nn

from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat, ops, variables
from debug_agent.adapters.torch.compiled.arming import Arming
from debug_agent.adapters.torch.compiled.compat import Translator
from debug_agent.adapters.torch.compiled.marks import Layout, Mark, Place
from debug_agent.adapters.torch.compiled.variables import Variable
from debug_agent.adapters.torch.graphs.listing import UNLISTED
from debug_agent.adapters.torch.ops import LIBRARY

NOT_PLAIN = "in a compiled graph, tensor subclasses such as DTensor get no tap"
NO_GRADIENTS = "with compiled autograd, gradients in compiled graphs get no tap"


class Trace:
    def __init__(
        self, output: compat.Output, arming: Arming, report: Callable[[str], None]
    ) -> None:
        self.layout = Layout(weakref.ref(compat.code_of(output)))
        self.nodes: dict[Mark, fx.Node] = {}
        self.inputs: list[tuple[Mark, int, fx.Node]] = []
        """The tensors that are inputs of the graph, and may get their gradient from outside it."""
        self.depth = 0
        self.on_xla = False
        self._output = output
        self._arming = arming
        self._report = report
        self._scope = compat.traced_scope(output)
        self._scopes: list[str] = []

    def enter_module(
        self, translator: Translator, variable: Variable, arguments: dict[object, Variable]
    ) -> Place | None:
        module, source = variable.value, variable.source
        if source is None or eager_compat.unwrap(module) is not module:
            return None
        name, holder = compat.expression(source), compat.expression(compat.holder_of(source))
        try:
            holding = compat.evaluate(holder, self._scope)
        except (NameError, LookupError, SyntaxError):  # not one of the frame's own values
            return None
        place = self._place(Place("module", name, _user_line(translator), holder))
        if not self.depth:
            self._add(Mark("model", place))
        place.armed = not place.obstacle and self._arming.arms(
            self.layout, place, module, holding, lambda: self._is_on_cpu(holding, arguments)
        )
        if place.armed:
            self._tensors("enter", place, arguments)
        return place

    def leave_module(self, place: Place, result: Variable) -> None:
        if place.armed:
            self._tensors("leave", place, result)

    def inspect(
        self, translator: Translator, value: Variable, name: Variable, extras: Variable
    ) -> None:
        place = self._place(Place("inspect", self._name(name), _user_line(translator)))
        place.armed = not place.obstacle
        if place.armed:
            self._tensors("leave", place, value, extras.realize().items)

    def enter_scope(self, translator: Translator, name: Variable) -> None:
        self._scopes.append(self._name(name))
        self.layout.places.append(Place("scope", self._scopes[-1], _user_line(translator)))

    def exit_scope(self, _translator: Translator) -> None:
        del self._scopes[-1:]

    def note(self, _translator: Translator, values: Variable) -> None:
        noted = dict(variables.children(self._output, values))
        self._statement(Mark("note", paths=tuple(map(str, noted))), list(noted.values()))

    def step(self, _translator: Translator, number: Variable) -> None:
        self._statement(Mark("step"), [number])

    def _name(self, name: Variable) -> str:
        return ".".join([*self._scopes[-1:], name.realize().as_python_constant()])

    def _place(self, place: Place) -> Place:
        if inside := self._inside():
            place.obstacle = f"in a compiled graph, sites inside {inside} get no tap"
        self.layout.places.append(place)
        return place

    def _inside(self) -> str:
        names = compat.enclosing_operators(self._output)
        return names[0] if names else "a torch.func transform" if compat.is_transforming() else ""

    def _is_on_cpu(self, holding: nn.Module, arguments: dict[object, Variable]) -> bool:
        if (held := next(chain(holding.parameters(), holding.buffers()), None)) is not None:
            return held.is_cpu
        return all(found.example.is_cpu for found in variables.tensors_in(self._output, arguments))

    def _tensors(
        self,
        kind: Literal["enter", "leave"],
        place: Place,
        value: Variable,
        extras: list[Variable] | None = None,
    ) -> None:
        everything = variables.tensors_in(self._output, value)
        found = [traced for traced in everything if variables.is_plain(traced.example)]
        if len(found) < len(everything):
            place.obstacle = NOT_PLAIN
        self.on_xla = self.on_xla or any(t.example.device.type == "xla" for t in found)
        proxies = [traced.proxy for traced in found]
        mark = Mark(kind, place, tuple(t.path for t in found))
        mark.operands = tuple(variables.operand(extra, proxies) for extra in extras or ())
        differentiated = []
        for position, traced in enumerate(found):
            node = traced.proxy.node
            if not traced.example.requires_grad:
                continue
            if compat.has_compiled_autograd():
                place.obstacle = NO_GRADIENTS
            elif node.op == "placeholder" and self._is_unused_input(node):
                self.inputs.append((mark, position, node))
            else:
                differentiated.append(position)
        self._add(mark, proxies, differentiated)

    def _is_unused_input(self, node: fx.Node) -> bool:
        """One that the graph has used may have been written to since it came in."""
        is_outermost = node.graph is self._output.root_tracer.graph
        return is_outermost and all(user.target is ops.tap for user in node.users)

    def _statement(self, mark: Mark, values: list[Variable]) -> None:
        if inside := self._inside():
            self._report(f"adapters.{mark.kind} does nothing inside {inside} in a compiled graph")
            return
        proxies: list[fx.Proxy] = []
        mark.operands = tuple(variables.operand(value, proxies) for value in values)
        devices = (getattr(p.node.meta["example_value"], "device", None) for p in proxies)
        self.on_xla = self.on_xla or any(d is not None and d.type == "xla" for d in devices)
        self._add(mark, proxies)

    def _add(
        self,
        mark: Mark,
        proxies: list[fx.Proxy] | None = None,
        differentiated: list[int] | None = None,
    ) -> None:
        # Even a call with no tensor gets a node for now, or Dynamo might compile no graph at all.
        if proxies is not None:
            arguments = len(self.layout.marks), proxies, differentiated or []
            self.nodes[mark] = node = compat.add_call(self._output, ops.tap, *arguments)
            node.meta[UNLISTED] = True
            mark.tapped = bool(proxies)
        if not mark.tapped and all(earlier.leads for earlier in self.layout.marks[-1:]):
            # A model's call sets the gates, so it should not wait for the first tap.
            mark.leads = mark.kind == "model" or not has_ops(self._output.graph)
        self.layout.marks.append(mark)


def has_ops(graph: fx.Graph) -> bool:
    return any(node.op.startswith("call_") and node.target is not ops.tap for node in graph.nodes)


def _user_line(translator: Translator) -> str:
    lines = compat.traced_lines(translator)
    own = (
        f"{f}:{n}" for f, n in lines if not LIBRARY.holds(f) and not f.endswith("/contextlib.py")
    )
    return next(own, "")
