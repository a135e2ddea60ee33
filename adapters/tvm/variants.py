"""Splits a Relax function into two variants, of which only one has taps, and a gate that picks one.

The plain variant is therefore fused and memory-planned as if there were no taps. It must be a
function of its own, because FuseOps does not look inside the gate's `else` branch.
"""

from collections.abc import Callable

import numpy as np
import tvm
from tvm import IRModule, relax

from debug_agent.adapters.tvm import compat, editing
from debug_agent.adapters.tvm.editing import Taps
from debug_agent.adapters.tvm.specs import ENTER, TAP, Manifest, TapSpec

_PLAIN_OF = "debug_agent.plain_of"
_PROBED_OF = "debug_agent.probed_of"
_FORCE_PURE = "relax.force_pure"
_LOWERED_AS_ONE = ("Primitive", "Composite", "Codegen")
# Passes change the signature of a function with these attributes, but not its call sites.
_OF_ENTRY_POINTS = ("global_symbol", "num_input", "params")

Chooser = Callable[[str, relax.Function], Taps]


def own_functions(mod: IRModule) -> dict[str, relax.Function]:
    """The Relax functions that are not lowered as one kernel, as they were before gating."""
    plain, found = _variants(mod, _PLAIN_OF), {}
    for variable, function in mod.functions_items():
        name = str(variable.name_hint)
        if (
            isinstance(function, relax.Function)
            and name != compat.EFFECT_SETUP
            and not any(key in function.attrs for key in (*_LOWERED_AS_ONE, _PLAIN_OF, _PROBED_OF))
        ):
            code = mod[plain[name]] if name in plain else function
            found[name] = _with_body(code, without(code.body, ENTER), function.attrs)
    return found


def without(body: relax.SeqExpr, callee: str) -> relax.SeqExpr:
    return editing.rewrite(body, lambda b: [b] if editing.arguments_to(callee, b) is None else [])


def has_taps(function: relax.Function) -> bool:
    return bool(_specs(function.body))


def gate_module(mod: IRModule, choose: Chooser = lambda name, function: Taps()) -> IRModule:
    """Gates each function. Keeps the taps of `inspect`; the chosen taps replace earlier ones."""
    functions, probed, stripped = own_functions(mod), _variants(mod, _PROBED_OF), mod.clone()
    for variable in (*probed.values(), *_variants(mod, _PLAIN_OF).values()):
        del stripped[variable]
    called = {
        callee.name_hint
        for name, function in functions.items()
        for callee in relax.analysis.all_global_vars(function)
        if callee.name_hint != name
    }
    builder = relax.BlockBuilder(stripped)
    for name, function in functions.items():
        source = _with_inspect_taps(mod[probed[name]], function) if name in probed else function
        taps = choose(name, source)
        body = taps.insert_into(editing.rewrite(source.body, _made_impure))
        tapped = dict.fromkeys(spec.site_spec for spec in _specs(body))
        untapped = [site for site in dict.fromkeys(taps.untapped) if site not in tapped]
        outermost = "global_symbol" in function.attrs and name not in called
        gate = _gate(Manifest(name, outermost, tuple(tapped), tuple(untapped)))
        if tapped:
            function = _dispatcher(builder, name, gate, function, _with_body(source, body))
        elif untapped or outermost:
            body = editing.preceded(function.body, [gate])
            function = _force_pure(_with_body(function, body))
        builder.update_func(mod.get_global_var(name), function)
    return builder.get()


def _variants(mod: IRModule, role: str) -> dict[str, relax.GlobalVar]:
    return {
        str(function.attrs[role]): variable
        for variable, function in mod.functions_items()
        if role in function.attrs
    }


def _with_inspect_taps(probed: relax.Function, plain: relax.Function) -> relax.Function:
    """The function with only the taps of `inspect`, which exist only in the `probed` variant."""

    def keep(binding: relax.Binding) -> list[relax.Binding]:
        spec = _spec(binding)
        return [binding] if spec is None or spec.edge == "at" else []

    function = _with_body(probed, editing.rewrite(probed.body, keep))
    return function if has_taps(function) else plain


def _gate(manifest: Manifest) -> relax.Binding:
    # A tensor crosses into Python by reference; a long string would be copied at every call.
    text = relax.const(np.frombuffer(manifest.encode(), np.uint8))
    arguments = [tvm.ir.StringImm(manifest.digest()), text]
    return editing.call_out(ENTER, arguments, tvm.ir.PrimType("bool"))


def _dispatcher(
    builder: relax.BlockBuilder,
    name: str,
    gate: relax.Binding,
    function: relax.Function,
    tapped: relax.Function,
) -> relax.Function:
    # The plain variant keeps the function's variables, by which their origins are known.
    plain = _with_body(function, without(function.body, TAP))
    variants = {
        f"{name}_probed": _private(_cut_at_taps(tapped)).with_attr(_PROBED_OF, name),
        f"{name}_plain": _private(plain).with_attr(_PLAIN_OF, name),
    }
    parameters = list(function.params)
    calls = [
        relax.Call(builder.add_func(variant, label), parameters)
        for label, variant in variants.items()
    ]
    builder.begin_scope(parameters)
    body = builder.normalize(
        relax.SeqExpr([relax.BindingBlock([gate])], relax.If(gate.var, *calls))
    )
    builder.end_scope()
    return relax.utils.copy_with_new_vars(_force_pure(_with_body(function, body)))


def _cut_at_taps(function: relax.Function) -> relax.Function:
    """Splits dataflow blocks at the taps, since such a block cannot hold an impure call."""
    scratch = IRModule({"variant": relax.utils.copy_with_new_vars(_force_pure(_private(function)))})
    with tvm.transform.PassContext():  # the user's instruments must not see the state in between
        scratch = relax.transform.ConvertToDataflow(1)(relax.transform.ToNonDataflow()(scratch))
    return scratch["variant"]


def _with_body(
    like: relax.Function, body: relax.SeqExpr, attrs: tvm.ir.DictAttrs | None = None
) -> relax.Function:
    attrs = like.attrs if attrs is None else attrs
    return relax.Function(like.params, body, like.ret_ty, like.is_pure, attrs)


def _private(function: relax.Function) -> relax.Function:
    for key in _OF_ENTRY_POINTS:
        function = function.without_attr(key)
    return function


def _force_pure(function: relax.Function) -> relax.Function:
    """A pure function stays pure to its callers, who may be in a dataflow block."""
    return function.with_attr(_FORCE_PURE, True) if function.is_pure else function


def _made_impure(binding: relax.Binding) -> list[relax.Binding]:
    arguments = editing.arguments_to(TAP, binding)
    return [binding if arguments is None else editing.call_out(TAP, arguments, relax.AnyType())]


def _spec(binding: relax.Binding) -> TapSpec | None:
    arguments = editing.arguments_to(TAP, binding)
    return None if arguments is None else TapSpec.decode(arguments[0].value)


def _specs(body: relax.SeqExpr) -> list[TapSpec]:
    return [spec for binding in editing.bindings_of(body) if (spec := _spec(binding)) is not None]
