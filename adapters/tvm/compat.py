"""Everything that we use of TVM and that is not its public API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.exporter import Exporter

__all__ = ["Exporter"]

TORCH_IMPORTER = "tvm.relax.frontend.torch.exported_program_translator"
"""Its `ExportedProgramImporter` keeps, in `env`, the Relax value of each fx node."""

EFFECT_SETUP = "_initialize_effect"
NO_DEBUG_MODE = "only supported when debug mode is on"

ALLOCATE = "vm.builtin.alloc_tensor"
DEBUG_CALL = "vm.builtin.invoke_debug_func"
DEBUG_PRINT = "vm.builtin.debug_print"

BOOKKEEPING = (
    "shape_func",
    "compute_symbolic_expr",
    *(
        f"vm.builtin.{start}"
        for start in (
            *("alloc_", "check_", "copy", "cuda_graph.", "ensure_zero_offset", "invoke_", "make_"),
            *("match_", "null_value", "read_if_cond", "reshape", "shape_of", "tensor_to_shape"),
            "tuple_",
        )
    ),
)
"""How the names start of the functions that a VM calls and that compute no tensor."""


def expression_of(tensor: nn.Tensor) -> relax.Expr:
    return tensor._expr


def identity(value: Any) -> int:
    """The address of a C++ object, whose Python wrappers come and go."""
    return int(value.__chandle__())


def typed(expression: relax.Expr, ty: relax.Type) -> relax.Expr:
    """Gives a rebuilt expression its type without a block builder, which would check purity."""
    relax.expr._update_type(expression, ty)
    return expression


def set_instrument(vm: relax.VirtualMachine, instrument: object) -> None:
    """None removes it, which is only safe between calls: a factory may return a null function."""
    vm._set_instrument("vm.builtin.null_value" if instrument is None else instrument)


def idle_instrument() -> Callable[..., object]:
    """A native function that takes any arguments and does no harm."""
    function: Callable[..., object] = tvm.get_global_func("vm.builtin.make_tuple")
    return function


def calls_function(executable: object, name: str) -> bool:
    module = executable.mod if isinstance(executable, tvm.runtime.Executable) else executable
    return isinstance(module, tvm.runtime.Module) and bool(module["has_function"](name))


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    yield
    if getattr(owner, name) is replacement:  # else someone has wrapped ours, which stays harmless
        setattr(owner, name, original)


def attributes_of(attributes: tvm.ir.Attrs) -> dict[str, Any]:
    if isinstance(attributes, tvm.ir.DictAttrs):
        return dict(attributes.items())
    fields = getattr(type(attributes).__tvm_ffi_type_info__, "fields", None) or ()
    return {field.name: getattr(attributes, field.name) for field in fields}
