"""Reads the symbolic values through which Dynamo sees a program. These APIs are private too."""

import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._dynamo import variables
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.tensor import SymNodeVariable

from debug_agent.adapters.sdk import leaves
from debug_agent.adapters.torch import compat as eager_compat
from debug_agent.adapters.torch.compiled import compat
from debug_agent.adapters.torch.compiled.marks import Operand

PRIVATE_APIS = True
"""Makes the guard report a failure in this file as an incompatibility, as for `compat.py`."""

Variable = Any


class TracedTensor(NamedTuple):
    path: str
    proxy: fx.Proxy
    example: Tensor


def tensors_in(output: compat.Output, value: Variable) -> list[TracedTensor]:
    """As `trees.leaves`, for a variable or a plain dict of them."""
    return list(_walk(output, value, "", ()))


def is_plain(tensor: Tensor) -> bool:
    """True if our custom op can take the tensor; subclasses and transforms have no rule for it."""
    return (
        type(tensor) in (Tensor, nn.Parameter, eager_compat.FakeTensor)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or eager_compat.is_transformed(tensor))
    )


def operand(value: Variable, proxies: list[fx.Proxy]) -> Operand:
    """Says where a mark finds `value` at run time. Values computed in the graph join `proxies`."""
    if _is_lazy(value) and value.source is not None and not isinstance(value.peek_value(), Tensor):
        return Operand("frame", compat.expression(value.source))
    value = value.realize()
    if isinstance(value, variables.TensorVariable):
        if not is_plain(_example(value)):
            return Operand("constant", None)
        proxies.append(value.as_proxy())
        return Operand("tensor", len(proxies) - 1)
    if isinstance(value, SymNodeVariable):
        proxies.append(value.as_proxy())
        return Operand("number", len(proxies) - 1)
    if value.is_python_constant():
        return Operand("constant", value.as_python_constant())
    if value.source is not None:
        return Operand("frame", compat.expression(value.source))
    return Operand("constant", None)


def children(output: compat.Output, value: Variable) -> list[tuple[object, Variable]]:
    if type(value) is dict:
        return list(value.items())
    value = value.realize()
    inner = value
    for name in ("_base_vt", "_dict_vt", "_list_vt", "_tuple_vt"):  # of a container's subclass
        if (base := vars(value).get(name)) is not None:
            inner = base
    if isinstance(inner, variables.ConstDictVariable):
        keys = [(key.vt, child) for key, child in inner.items.items()]
        return [
            (key.as_python_constant(), child) for key, child in keys if key.is_python_constant()
        ]
    if isinstance(inner, BaseListVariable):
        fields = getattr(value.python_type(), "_fields", range(len(inner.items)))
        return list(zip(fields, inner.items, strict=False))
    if isinstance(value, variables.UserDefinedObjectVariable):
        return _fields(output, value)
    return []


def _fields(output: compat.Output, value: Variable) -> list[tuple[object, Variable]]:
    if dataclasses.is_dataclass(value.value):
        names = [field.name for field in dataclasses.fields(value.value)]
    elif isinstance(value.value, SimpleNamespace):
        names = list(vars(value.value))
    else:
        return []
    found: dict[object, Variable] = {}
    if value.source is not None:
        held = [name for name in names if leaves(getattr(value.value, name, None), Tensor)]
        found |= {name: value.var_getattr(output.current_tx, name) for name in held}
    found |= output.side_effects.store_attr_mutations.get(value, {})
    return list(found.items())


def _walk(
    output: compat.Output, value: Variable, path: str, above: tuple[int, ...]
) -> Iterator[TracedTensor]:
    if _is_lazy(value):
        # Realizing a variable adds a guard, so only realize those that hold dense tensors.
        held = leaves(value.peek_value(), Tensor)
        if not held or any(tensor.layout is not torch.strided for _, tensor in held):
            return
    value = value if type(value) is dict else value.realize()
    if isinstance(value, variables.TensorVariable):
        yield TracedTensor(path, value.as_proxy(), _example(value))
    elif id(value) not in above:
        for key, child in children(output, value):
            yield from _walk(
                output, child, f"{path}.{key}" if above else str(key), (*above, id(value))
            )


def _is_lazy(value: Variable) -> bool:
    return issubclass(type(value), variables.LazyVariableTracker) and not value.is_realized()


def _example(value: Variable) -> Tensor:
    example: Tensor = value.as_proxy().node.meta["example_value"]
    return example
