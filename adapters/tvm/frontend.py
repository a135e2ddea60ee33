"""`inspect` in a Relax `nn.Module`: it leaves a tap, which gets its gate when the export ends."""

import numbers
import traceback
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent.adapters.sdk import Guard, Library, Site, leaves, line_of
from debug_agent.adapters.tvm import compat, variants
from debug_agent.adapters.tvm.specs import TAP, SiteSpec, TapSpec

SYMBOLIC = (nn.Tensor, relax.Expr)
LIBRARY = Library(tvm)

NEEDS_DEBUG = (
    "{} calls print_ or debug_func, but the model was exported without debug=True. Pass "
    "debug=True to export_tvm or jit, or use adapters.inspect, which does not need it."
)


def emit_inspect(guard: Guard, site: Site, value: object, extras: tuple[Any, ...]) -> None:
    builder = relax.BlockBuilder.current()
    if builder is None:
        guard.report(f"inspect({site.name!r}) got a Relax value outside any function")
        return
    tensors = [(path, _expression(leaf)) for path, leaf in leaves(value, SYMBOLIC)]
    computed = [_computed(extra) for extra in extras]
    constants = tuple(
        (_constant(guard, site, extra),) if expression is None else ()
        for extra, expression in zip(extras, computed, strict=True)
    )
    paths = tuple(path for path, _ in tensors)
    spec = TapSpec(SiteSpec(site.name, site.type, site.source), "at", paths, constants)
    arguments = [*(e for _, e in tensors), *(e for e in computed if e is not None)]
    # Pure for now, since we are in a dataflow block.
    call = relax.call_pure_packed(
        TAP, tvm.ir.StringImm(spec.encode()), *arguments, ty_args=relax.AnyType()
    )
    builder.emit(call, name_hint="inspect")


def gated_export(
    guard: Guard, exported: Callable[[tvm.IRModule], None], build: Any, *args: Any, **kwargs: Any
) -> Any:
    """Wraps `Exporter.build`: lists the module, and gates the taps that `inspect` has left."""
    try:
        result = build(*args, **kwargs)
    except RuntimeError as error:
        if compat.NO_DEBUG_MODE in str(error):
            advice = NEEDS_DEBUG.format(_users_line(error))
            error.args = (f"{error} {advice}",)
            guard.report(advice)
        raise
    with guard:
        mod, rest = compat.split_export(result)
        exported(mod)
        if any(map(variants.has_taps, variants.own_functions(mod).values())):
            return variants.gate_module(mod), *rest
    return result


def _expression(value: Any) -> relax.Expr:
    return compat.expression_of(value) if isinstance(value, nn.Tensor) else value


def _computed(extra: object) -> relax.Expr | None:
    """The Relax expression that computes an extra; None if the extra is a constant."""
    if isinstance(extra, SYMBOLIC):
        return _expression(extra)
    if not isinstance(extra, list | tuple) or not extra:
        return None
    if all(isinstance(size, int) or tvm.ir.is_prim_expr(size) for size in extra):
        return relax.Tuple([relax.prim_value(size) for size in extra])
    if all(isinstance(item, nn.Tensor) for item in extra):
        return relax.Tuple([_expression(item) for item in extra])
    return None


def _constant(guard: Guard, site: Site, extra: object) -> object:
    if extra is None or isinstance(extra, bool | str):
        return extra
    if isinstance(extra, numbers.Real):
        return int(extra) if isinstance(extra, numbers.Integral) else float(extra)
    if isinstance(extra, list | tuple):
        return [_constant(guard, site, item) for item in extra]
    guard.report(
        f"inspect({site.name!r}) cannot compile in a {type(extra).__name__}, so its callback gets "
        "None; pass tensors, shapes, numbers and strings"
    )
    return None


def _users_line(error: BaseException) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if not LIBRARY.holds(frame.f_code.co_filename)]
    return line_of(own[-1]) if own else "It"
