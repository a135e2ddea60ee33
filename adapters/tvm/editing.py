"""Walks a Relax function's bindings, and puts taps between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import tvm
from tvm import relax

from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.specs import TAP, SiteSpec, TapSpec

Values = Sequence[tuple[str, relax.Expr]]
"""Expressions, each with its path."""


def bindings_of(body: relax.SeqExpr) -> Iterator[relax.Binding]:
    """In execution order, so an `If` follows the bindings of its branches."""
    for block in body.blocks:
        for binding in block.bindings:
            if isinstance(binding.value, relax.If):
                yield from bindings_of(binding.value.true_branch)
                yield from bindings_of(binding.value.false_branch)
            yield binding


def rewrite(
    body: relax.SeqExpr, replace: Callable[[relax.Binding], Iterable[relax.Binding]]
) -> relax.SeqExpr:
    """Replaces each binding. Variables are reused, so their origins stay known."""

    def descend(binding: relax.Binding) -> relax.Binding:
        value = binding.value
        if not (isinstance(binding, relax.VarBinding) and isinstance(value, relax.If)):
            return binding
        branches = rewrite(value.true_branch, replace), rewrite(value.false_branch, replace)
        return relax.VarBinding(
            binding.var, compat.typed(relax.If(value.cond, *branches), value.ty)
        )

    blocks = [
        type(block)([new for binding in block.bindings for new in replace(descend(binding))])
        for block in body.blocks
    ]
    return compat.typed(relax.SeqExpr(blocks, body.body), body.ty)


def preceded(body: relax.SeqExpr, first: Sequence[relax.Binding]) -> relax.SeqExpr:
    blocks = [relax.BindingBlock(list(first)), *body.blocks] if first else body.blocks
    return compat.typed(relax.SeqExpr(blocks, body.body), body.ty)


def call_out(name: str, arguments: Sequence[relax.Expr], ty: relax.Type) -> relax.Binding:
    """An impure call, which no pass removes or moves."""
    call = relax.Call(relax.ExternFunc(name), list(arguments), ty_args=[ty], ret_ty=ty)
    return relax.VarBinding(relax.Var(name.rpartition(".")[2], ty), call)


def tap(spec: TapSpec, values: Iterable[relax.Expr]) -> relax.Binding:
    return call_out(TAP, [tvm.ir.StringImm(spec.encode()), *values], relax.AnyType())


def arguments_to(name: str, binding: relax.Binding) -> list[relax.Expr] | None:
    """The arguments, if the binding calls the packed function `name`, purely or not."""
    call = binding.value
    if not isinstance(call, relax.Call):
        return None
    pure = name_of(call.op) == "relax.call_pure_packed"
    callee, *arguments = call.args if pure else (call.op, *call.args)
    return arguments if name_of(callee) == name else None


def name_of(callee: relax.Expr) -> str:
    """Of an op, a packed function, a function of the module, or a variable."""
    if isinstance(callee, relax.ExternFunc):
        return str(callee.global_symbol)
    if isinstance(callee, relax.GlobalVar):
        return str(callee.name_hint)
    return str(getattr(callee, "name", ""))


def holds_tensors(ty: relax.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return any(map(holds_tensors, ty.fields))
    return isinstance(ty, relax.TensorType)


@dataclass
class Taps:
    """The taps to add to a function, by the identity of the variable that they surround."""

    first: list[relax.Binding] = field(default_factory=list)
    before: dict[int, list[relax.Binding]] = field(default_factory=lambda: defaultdict(list))
    after: dict[int, list[relax.Binding]] = field(default_factory=lambda: defaultdict(list))
    untapped: list[SiteSpec] = field(default_factory=list)

    def insert_into(self, body: relax.SeqExpr) -> relax.SeqExpr:
        def surround(binding: relax.Binding) -> list[relax.Binding]:
            key = compat.identity(binding.var)
            return [*self.before.get(key, ()), binding, *self.after.get(key, ())]

        return preceded(rewrite(body, surround), self.first)
