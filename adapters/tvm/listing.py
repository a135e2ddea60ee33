"""A Relax function as text: a line for each binding, then a count for each op."""

import hashlib
import linecache
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

import tvm
from tvm import relax

from debug_agent.adapters.sdk import ListingOptions
from debug_agent.adapters.tvm import compat, editing, variants
from debug_agent.adapters.tvm.bindings import callee_and_arguments, source_of
from debug_agent.adapters.tvm.imported import ImportedCall
from debug_agent.adapters.tvm.origins import origins
from debug_agent.adapters.tvm.specs import TAP


class Listing:
    """Leaves out our gate and taps, so a function reads the same with and without them."""

    def __init__(self, name: str, function: relax.Function) -> None:
        self._name = name
        self._parameters = list(function.params)
        self._body = variants.without(function.body, TAP)
        self._ops = self._ops_by_variable()

    def hash(self) -> str:
        """The same, in any process, for functions with the same bindings, dtypes and shapes."""
        text = self.text(ListingOptions("", "", False, False, False, "", show_spec=True))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]

    def text(self, options: ListingOptions) -> str:
        lines = [options.msg] if options.msg else []
        lines.append(f"function {self._name}:")
        lines += (f"  %{p.name} = input{_spec(p, options)}" for p in self._parameters)
        lines += self._lines(self._body, options, "  ", "return")
        calls = (
            b.value for b in editing.bindings_of(self._body) if isinstance(b.value, relax.Call)
        )
        counts = Counter(callee_and_arguments(call)[0] for call in calls)
        lines.append(f"ops: {counts.total()}")
        lines += (f"  {count:6}  {op}" for op, count in counts.most_common())
        return "\n".join(lines) + "\n"

    def _lines(
        self, body: relax.SeqExpr, options: ListingOptions, indent: str, end: str
    ) -> Iterator[str]:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            variable, value = binding.var, binding.value
            yield f"{indent}%{variable.name} = {_value(value)}{_spec(variable, options)}"
            if isinstance(value, relax.If):
                yield from self._lines(value.true_branch, options, indent + "  ", "yield")
                yield f"{indent}else"
                yield from self._lines(value.false_branch, options, indent + "  ", "yield")
            elif options.show_src:
                yield from (f"{indent}    {line}" for line in self._sources(binding, options))
        yield f"{indent}{end} {_value(body.body)}"

    def _sources(self, binding: relax.Binding, options: ListingOptions) -> Iterator[str]:
        op = self._ops.get(compat.identity(binding.var))
        file, _, number = (op.site_spec.op_source if op else source_of(binding)).rpartition(":")
        frames = [(file, int(number))] if file else []
        if op is not None:
            yield f"in {op.site_spec.name} ({op.site_spec.type}), from {op.site_spec.op}"
            if options.show_all_frames or not re.search(options.path_filter, file):
                frames = list(op.frames)
        frames = [frame for frame in frames if re.search(options.path_filter, frame[0])]
        for path, line in frames if options.show_all_frames else frames[-1:]:
            code = linecache.getline(path, line).strip()
            shown = path if options.show_full_path else PurePath(path).name
            yield f"{shown}:{line}{code and f': {code}'}"

    def _ops_by_variable(self) -> dict[int, ImportedCall]:
        """The PyTorch op behind each variable. An op may span bindings; only its last is known."""
        root = origins.of(self._body)
        ops = root.ops() if root else []
        ends = {compat.identity(value): op for op in reversed(ops) for _, value in op.outputs}
        found, op = {}, None
        for binding in reversed(list(editing.bindings_of(self._body))):
            key = compat.identity(binding.var)
            if (op := ends.get(key, op)) is not None:
                found[key] = op
        return found


def _value(value: relax.Expr) -> str:
    if isinstance(value, relax.Var):
        return f"%{value.name}"
    if isinstance(value, relax.Call):
        callee, arguments = callee_and_arguments(value)
        return f"{callee}({', '.join([*map(_value, arguments), *_attributes(value)])})"
    if isinstance(value, relax.Tuple):
        return f"({', '.join(map(_value, value.fields))})"
    if isinstance(value, relax.TupleGetItem):
        return f"{_value(value.tuple_value)}[{value.index}]"
    if isinstance(value, relax.If):
        return f"if {_value(value.cond)}"
    if isinstance(value, relax.ShapeExpr):
        return f"[{', '.join(map(str, value.values))}]"
    if isinstance(value, tvm.ir.StringImm):
        return repr(str(value.value))
    if isinstance(value, tvm.ir.GenericConst):
        return f"constant {_type(value.ty)}"
    return str(value) if tvm.ir.is_prim_expr(value) else editing.name_of(value) or _type(value.ty)


def _attributes(call: relax.Call) -> list[str]:
    settings = {} if call.attrs is None else compat.attributes_of(call.attrs)
    return [f"{key}={value}" for key, value in settings.items() if value is not None]


def _spec(variable: relax.Var, options: ListingOptions) -> str:
    return f"  # {_type(variable.ty)}" if options.show_spec else ""


def _type(ty: relax.Type) -> str:
    if isinstance(ty, relax.TupleType):
        return f"({', '.join(map(_type, ty.fields))})"
    if not isinstance(ty, relax.TensorType):
        return type(ty).__name__.removesuffix("Type").lower()
    return f"{ty.dtype}{_value(ty.shape) if isinstance(ty.shape, relax.ShapeExpr) else '[...]'}"
