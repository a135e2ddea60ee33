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
from debug_agent.adapters.torch.compiled.dtensors import Sharding
from debug_agent.adapters.torch.compiled.marks import GraphLayout, Mark, TracedSite
from debug_agent.adapters.torch.compiled.variables import Variable
from debug_agent.adapters.torch.graphs.listing import UNLISTED
from debug_agent.adapters.torch.measure.shards import is_dtensor
from debug_agent.adapters.torch.modules.ops import LIBRARY

NOT_PLAIN = "in a compiled graph, tensor subclasses other than DTensor get no tap"
NO_GRADIENTS = "with compiled autograd, gradients in compiled graphs get no tap"


class GraphTrace:
    def __init__(
        self, output: compat.Output, arming: Arming, report: Callable[[str], None]
    ) -> None:
        self.layout = GraphLayout(weakref.ref(compat.code_of(output)))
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
    ) -> TracedSite | None:
        module, source = variable.value, variable.source
        if source is None or eager_compat.unwrap(module) is not module:
            return None
        name, holder = compat.expression(source), compat.expression(compat.holder_of(source))
        try:
            holding = compat.evaluate(holder, self._scope)
        except (NameError, LookupError, SyntaxError):  # not one of the frame's own values
            return None
        self._arming.prepare(module, holding)
        traced = self._register(TracedSite("module", name, _user_line(translator), holder))
        if not self.depth:
            self._add(Mark("model", traced))
        traced.armed = not traced.skip_reason and self._arming.arms(
            self.layout, traced, module, holding, lambda: self._is_on_cpu(holding, arguments)
        )
        if traced.armed:
            sites = self._arming.sites_of(module, holding)
            traced.is_capturable = self._arming.may_capture(self.layout, traced, sites)
            self._tensors("enter", traced, arguments)
        return traced

    def leave_module(self, traced: TracedSite, result: Variable) -> None:
        if traced.armed:
            self._tensors("leave", traced, result)

    def inspect(
        self, translator: Translator, value: Variable, name: Variable, extras: Variable
    ) -> None:
        traced = self._register(TracedSite("inspect", self._name(name), _user_line(translator)))
        traced.armed = not traced.skip_reason
        if traced.armed:
            traced.is_capturable = self._arming.may_capture(self.layout, traced, [])
            self._tensors("leave", traced, value, extras.realize().items)

    def enter_scope(self, translator: Translator, name: Variable) -> None:
        self._scopes.append(self._name(name))
        self.layout.sites.append(TracedSite("scope", self._scopes[-1], _user_line(translator)))

    def exit_scope(self, _translator: Translator) -> None:
        del self._scopes[-1:]

    def note(self, _translator: Translator, values: Variable) -> None:
        noted = dict(variables.children(self._output, values))
        self._statement(Mark("note", paths=tuple(map(str, noted))), list(noted.values()))

    def step(self, _translator: Translator, number: Variable) -> None:
        self._statement(Mark("step"), [number])

    def _name(self, name: Variable) -> str:
        return ".".join([*self._scopes[-1:], name.realize().as_python_constant()])

    def _register(self, traced: TracedSite) -> TracedSite:
        if inside := self._inside():
            traced.skip_reason = f"in a compiled graph, sites inside {inside} get no tap"
        self.layout.sites.append(traced)
        return traced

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
        traced: TracedSite,
        value: Variable,
        extras: list[Variable] | None = None,
    ) -> None:
        everything = variables.tensors_in(self._output, value)
        found = [x for x in everything if variables.is_plain(x.example) or is_dtensor(x.example)]
        if len(found) < len(everything):
            traced.skip_reason = NOT_PLAIN
        self.on_xla = self.on_xla or any(t.example.device.type == "xla" for t in found)
        proxies = [leaf.proxy for leaf in found]
        mark = Mark(kind, traced, tuple(t.path for t in found))
        mark.operands = tuple(variables.operand(extra, proxies) for extra in extras or ())
        differentiated = []
        for position, leaf in enumerate(found):
            node = leaf.proxy.node
            if is_dtensor(leaf.example) and (sharding := Sharding.of(leaf.example)):
                mark.shardings[position] = sharding
            if not leaf.example.requires_grad:
                continue
            if compat.has_compiled_autograd():
                traced.skip_reason = NO_GRADIENTS
            elif node.op == "placeholder" and self._is_unused_input(node):
                self.inputs.append((mark, position, node))
            else:
                differentiated.append(position)
        examples = [proxy.node.meta.get("example_value") for proxy in proxies]
        capturable = traced.is_capturable and not any(map(is_dtensor, examples))
        self._add(mark, proxies, differentiated, capturable and ops.can_capture(examples))

    def _is_unused_input(self, node: fx.Node) -> bool:
        """An input that the graph has already used may have been modified in place."""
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
        capturable: bool = False,
    ) -> None:
        # Even a call with no tensor gets a node for now, or Dynamo might compile no graph at all.
        if proxies is not None:
            arguments = len(self.layout.marks), proxies, differentiated or [], capturable
            self.nodes[mark] = node = compat.add_call(self._output, ops.tap, *arguments)
            node.meta[UNLISTED] = True
            mark.tapped = bool(proxies)
        if not mark.tapped and all(earlier.is_early for earlier in self.layout.marks[-1:]):
            # Calling a model may start a step and set the gates, so do not wait for a tap.
            mark.is_early = mark.kind == "model" or not has_ops(self._output.graph)
        self.layout.marks.append(mark)


def has_ops(graph: fx.Graph) -> bool:
    return any(node.op.startswith("call_") and node.target is not ops.tap for node in graph.nodes)


def _user_line(translator: Translator) -> str:
    lines = compat.traced_lines(translator)
    own = (f"{f}:{n}" for f, n in lines if not LIBRARY.holds(f))
    return next(own, "")
