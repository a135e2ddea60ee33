"""Splits a Relax function into two twins, of which only one has taps, and a gate that picks one.

So the plain twin is fused and planned as if there were no taps. It cannot stay in the gate's `else`
branch: FuseOps does not look there.
"""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import IRModule, relax

from debug_agent.adapters.tvm import compat, weave
from debug_agent.adapters.tvm.specs import ENTER, TAP, Manifest, Spec
from debug_agent.adapters.tvm.weave import Taps

_PLAIN_OF = "debug_agent.plain_of"
_PROBED_OF = "debug_agent.probed_of"
_FORCE_PURE = "relax.force_pure"
_LOWERED_AS_ONE = ("Primitive", "Composite", "Codegen")
# Passes change the signature of a function that has these, and would not change the calls of it.
_OF_ENTRY_POINTS = ("global_symbol", "num_input", "params")

Chooser = Callable[[str, relax.Function], Taps]


def own_functions(mod: IRModule) -> dict[str, relax.Function]:
    """The functions that run binding by binding, as they were before any was given a gate."""
    plain, found = _twins(mod, _PLAIN_OF), {}
    for variable, function in mod.functions_items():
        name = str(variable.name_hint)
        if (
            isinstance(function, relax.Function)
            and name != compat.EFFECT_SETUP
            and not any(key in function.attrs for key in (*_LOWERED_AS_ONE, _PLAIN_OF, _PROBED_OF))
        ):
            code = mod[plain[name]] if name in plain else function
            found[name] = _remade(code, without(code.body, ENTER), function.attrs)
    return found


def without(body: relax.SeqExpr, callee: str) -> relax.SeqExpr:
    return weave.rewrite(body, lambda b: [b] if weave.arguments_to(callee, b) is None else [])


def has_taps(function: relax.Function) -> bool:
    return bool(_specs(function.body))


def gate_module(mod: IRModule, choose: Chooser = lambda name, function: Taps()) -> IRModule:
    """Keeps the taps of `inspect` and adds the chosen ones, in place of any chosen before."""
    functions, probed, stripped = own_functions(mod), _twins(mod, _PROBED_OF), mod.clone()
    for variable in (*probed.values(), *_twins(mod, _PLAIN_OF).values()):
        del stripped[variable]
    called = {
        callee.name_hint
        for name, function in functions.items()
        for callee in relax.analysis.all_global_vars(function)
        if callee.name_hint != name
    }
    builder = relax.BlockBuilder(stripped)
    for name, function in functions.items():
        source = _inspecting(mod[probed[name]], function) if name in probed else function
        taps = choose(name, source)
        body = taps.weave(weave.rewrite(source.body, _made_impure))
        tapped = dict.fromkeys(spec.place for spec in _specs(body))
        untapped = [place for place in dict.fromkeys(taps.untapped) if place not in tapped]
        outermost = "global_symbol" in function.attrs and name not in called
        gate = _gate(Manifest(name, outermost, tuple(tapped), tuple(untapped)))
        if tapped:
            function = _choosing(builder, name, gate, function, _remade(source, body, source.attrs))
        elif untapped or outermost:
            body = weave.preceded(function.body, [gate])
            function = _excused(_remade(function, body, function.attrs))
        builder.update_func(mod.get_global_var(name), function)
    return builder.get()


def _twins(mod: IRModule, role: str) -> dict[str, relax.GlobalVar]:
    return {
        str(function.attrs[role]): variable
        for variable, function in mod.functions_items()
        if role in function.attrs
    }


def _inspecting(probed: relax.Function, plain: relax.Function) -> relax.Function:
    """The code with the taps of `inspect` alone. If there are any, only `probed` has them."""

    def keep(binding: relax.Binding) -> list[relax.Binding]:
        spec = _spec(binding)
        return [binding] if spec is None or spec.edge == "at" else []

    function = _remade(probed, weave.rewrite(probed.body, keep), probed.attrs)
    return function if has_taps(function) else plain


def _gate(manifest: Manifest) -> relax.Binding:
    # A tensor crosses into Python by reference; a long string would be copied at every call.
    text = relax.const(np.frombuffer(manifest.encode(), np.uint8))
    arguments = [tvm.ir.StringImm(manifest.digest()), text]
    return weave.call_out(ENTER, arguments, tvm.ir.PrimType("bool"))


def _choosing(
    builder: relax.BlockBuilder,
    name: str,
    gate: relax.Binding,
    function: relax.Function,
    tapped: relax.Function,
) -> relax.Function:
    # The plain twin keeps the function's variables, by which their origins are known.
    plain = _remade(function, without(function.body, TAP), function.attrs)
    twins = {
        f"{name}_probed": _private(_cut_at_taps(tapped)).with_attr(_PROBED_OF, name),
        f"{name}_plain": _private(plain).with_attr(_PLAIN_OF, name),
    }
    parameters = list(function.params)
    calls = [relax.Call(builder.add_func(twin, label), parameters) for label, twin in twins.items()]
    builder.begin_scope(parameters)
    body = builder.normalize(
        relax.SeqExpr([relax.BindingBlock([gate])], relax.If(gate.var, *calls))
    )
    builder.end_scope()
    return relax.utils.copy_with_new_vars(_excused(_remade(function, body, function.attrs)))


def _cut_at_taps(function: relax.Function) -> relax.Function:
    """A dataflow block cannot hold an impure call, so it becomes one block between each two."""
    scratch = IRModule({"twin": relax.utils.copy_with_new_vars(_excused(_private(function)))})
    with tvm.transform.PassContext():  # the user's instruments must not see the state in between
        scratch = relax.transform.ConvertToDataflow(1)(relax.transform.ToNonDataflow()(scratch))
    return scratch["twin"]


def _remade(like: relax.Function, body: relax.SeqExpr, attrs: tvm.ir.DictAttrs) -> relax.Function:
    return relax.Function(like.params, body, like.ret_ty, like.is_pure, attrs)


def _private(function: relax.Function) -> relax.Function:
    for key in _OF_ENTRY_POINTS:
        function = function.without_attr(key)
    return function


def _excused(function: relax.Function) -> relax.Function:
    """A pure function stays pure to its callers, who may be in a dataflow block."""
    return function.with_attr(_FORCE_PURE, True) if function.is_pure else function


def _made_impure(binding: relax.Binding) -> list[relax.Binding]:
    arguments = weave.arguments_to(TAP, binding)
    return [binding if arguments is None else weave.call_out(TAP, arguments, relax.AnyType())]


def _spec(binding: relax.Binding) -> Spec | None:
    arguments = weave.arguments_to(TAP, binding)
    return None if arguments is None else Spec.decode(arguments[0].value)


def _specs(body: relax.SeqExpr) -> list[Spec]:
    return [spec for binding in weave.bindings_of(body) if (spec := _spec(binding)) is not None]
