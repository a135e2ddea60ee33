"""Chooses where a function's taps go: at PyTorch's modules and ops, or else at its bindings."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

from tvm import relax

from debug_agent.adapters.tvm import compat, editing
from debug_agent.adapters.tvm.editing import Taps, Values
from debug_agent.adapters.tvm.imported import ImportedCall
from debug_agent.adapters.tvm.origins import origins
from debug_agent.adapters.tvm.specs import SiteSpec, TapSpec

Wanted = Callable[[SiteSpec, bool], bool]
"""Whether a site gets a tap. The second argument is True for a single op."""

_CALLS_ITS_FIRST_ARGUMENT = "relax.call_"
_UNINITIALIZED = ("relax.builtin.", "relax.memory.", "relax.vm.")


def choose_taps(name: str, function: relax.Function, wanted: Wanted) -> Taps:
    root = origins.of(function.body)
    if root is None:
        return _at_bindings(name, function, wanted)
    return _AtImportedCalls(function, wanted).add_taps(root)


def callee_and_arguments(call: relax.Call) -> tuple[str, list[relax.Expr]]:
    """For `call_tir` and similar ops, returns the function that they call."""
    name, arguments = editing.name_of(call.op), list(call.args)
    if not (name.startswith(_CALLS_ITS_FIRST_ARGUMENT) and arguments):
        return name, arguments
    callee, *rest = arguments
    bundled = rest and isinstance(rest[0], relax.Tuple)
    return editing.name_of(callee) or name, [*rest[0].fields, *rest[1:]] if bundled else rest


def source_of(binding: relax.Binding) -> str:
    for span in (binding.value.span, binding.span, binding.var.span):
        if (file := getattr(span, "source_name", None)) is not None:
            return f"{file.name}:{span.line}"
    return ""


def _at_bindings(name: str, function: relax.Function, wanted: Wanted) -> Taps:
    taps, uses = Taps(), Counter[str]()
    for binding in editing.bindings_of(function.body):
        variable, call = binding.var, binding.value
        if not (isinstance(call, relax.Call) and editing.holds_tensors(variable.ty)):
            continue
        op, arguments = callee_and_arguments(call)
        if op.startswith(_UNINITIALIZED):
            continue
        repeat = uses[variable.name]
        uses[variable.name] += 1
        label = f"{variable.name}_{repeat}" if repeat else variable.name
        site_spec = SiteSpec(f"{name}.{label}", op, source_of(binding))
        if not wanted(site_spec, True):
            taps.untapped.append(site_spec)
            continue
        inputs = [
            (str(index), argument)
            for index, argument in enumerate(arguments)
            if isinstance(argument, relax.Var) and editing.holds_tensors(argument.ty)
        ]
        taps.before[compat.identity(variable)].append(_tap(site_spec, "before", inputs))
        taps.after[compat.identity(variable)].append(_tap(site_spec, "after", [("", variable)]))
    return taps


class _AtImportedCalls:
    """Taps imported modules and ops in call order, each after the latest binding seen so far."""

    def __init__(self, function: relax.Function, wanted: Wanted) -> None:
        self._wanted = wanted
        self._taps = Taps()
        blocks = function.body.blocks
        self._bound = [compat.identity(b.var) for block in blocks for b in block.bindings]
        self._positions = {compat.identity(parameter): -1 for parameter in function.params}
        self._positions |= {variable: index for index, variable in enumerate(self._bound)}
        self._position = -1

    def add_taps(self, imported: ImportedCall) -> Taps:
        inputs, outputs = self._surviving(imported.inputs), self._surviving(imported.outputs)
        tapped = bool(outputs) and self._wanted(imported.site_spec, bool(imported.site_spec.op))
        if tapped:
            self._advance(inputs)
            self._add(_tap(imported.site_spec, "before", inputs))
        else:
            self._taps.untapped.append(imported.site_spec)
        for inner in imported.inside:
            self.add_taps(inner)
        self._advance(outputs)
        if tapped:
            self._add(_tap(imported.site_spec, "after", outputs))
        return self._taps

    def _surviving(self, values: Values) -> Values:
        return [(path, v) for path, v in values if compat.identity(v) in self._positions]

    def _advance(self, values: Values) -> None:
        for _, value in values:
            self._position = max(self._position, self._positions[compat.identity(value)])

    def _add(self, tap: relax.Binding) -> None:
        if self._position < 0:
            self._taps.first.append(tap)
        else:
            self._taps.after[self._bound[self._position]].append(tap)


def _tap(site_spec: SiteSpec, edge: Literal["before", "after"], values: Values) -> relax.Binding:
    spec = TapSpec(site_spec, edge, tuple(path for path, _ in values))
    return editing.tap(spec, (value for _, value in values))
