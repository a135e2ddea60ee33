"""Everything that we use of TVM and that is not its public API.

Whatever has changed is noted in `faults`, for `status`, and raises `IncompatibleVersion`.
"""

import importlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import tvm
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent.adapters.sdk import contextmanager, is_from_signal_handler

faults: dict[str, None] = {}
"""What is incompatible, in the order in which it was found."""

TORCH_IMPORTER = "tvm.relax.frontend.torch.exported_program_translator"

EFFECT_SETUP = "_initialize_effect"
NO_DEBUG_MODE = "only supported when debug mode is on"

NOTHING = "vm.builtin.null_value"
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
"""Name prefixes of the VM functions that compute no tensor."""


class IncompatibleVersion(ImportError):
    """An ImportError, so that `status` says "incompatible" if the adapter's start raises it."""


def note_fault(fault: str) -> None:
    faults[fault] = None


def _fail(name: str, error: Exception) -> NoReturn:
    if is_from_signal_handler(error):
        raise error
    note_fault(fault := f"this version's {name} is incompatible")
    raise IncompatibleVersion(f"{fault}: {error}") from error


@contextmanager
def _using(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001  (TVM raises all kinds for a wrong call)
        _fail(name, error)


def exporter() -> tuple[object, str]:
    """The method that `export_tvm` and `jit` call. It returns the IRModule, and more."""
    with _using("Exporter"):
        return importlib.import_module("tvm.relax.frontend.nn.exporter").Exporter, "build"


def split_export(result: Any) -> tuple[tvm.IRModule, list[Any]]:
    with _using("Exporter.build"):
        mod, *rest = result
        if not isinstance(mod, tvm.IRModule):
            raise TypeError(f"it gave a {type(mod).__name__} in place of an IRModule")
        return mod, rest


def builder() -> tuple[object, str]:
    """Where `tvm.compile` finds `relax.build`."""
    with _using("relax.vm_build"):
        return relax.vm_build, "build"


def torch_importer() -> tuple[object, str]:
    with _using("ExportedProgramImporter"):
        owner, name = (
            importlib.import_module(TORCH_IMPORTER).ExportedProgramImporter,
            "from_exported_program",
        )
        getattr(owner, name)
        return owner, name


def imported_values(importer: Any) -> dict[Any, Any]:
    """The Relax value of each fx node."""
    with _using("ExportedProgramImporter.env"):
        return dict(importer.env)


def builtin(name: str) -> Callable[..., object]:
    with _using(name):
        function: Callable[..., object] = tvm.get_global_func(name)
        return function


def split_debug_call(arguments: tuple[Any, ...]) -> tuple[str, str, tuple[Any, ...]]:
    """The name, the source line and the model's own arguments, from those of `DEBUG_CALL`."""
    with _using(DEBUG_CALL):
        _effect, name, source, *rest = arguments
        if not (isinstance(name, str) and isinstance(source, str)):
            raise TypeError("it was not given a name and a line")
        return str(name), str(source), tuple(rest)


def expression_of(tensor: nn.Tensor) -> relax.Expr:
    with _using("nn.Tensor._expr"):
        return tensor._expr


def identity(value: Any) -> int:
    """The address of a C++ object, whose Python wrappers come and go."""
    try:  # not `_using`: this runs for every argument of every kernel
        return int(value.__chandle__())
    except (AttributeError, TypeError) as error:
        _fail("Object.__chandle__", error)


def typed(expression: relax.Expr, ty: relax.Type) -> relax.Expr:
    """Gives a rebuilt expression its type without a block builder, which would check purity."""
    with _using("relax.expr._update_type"):
        relax.expr._update_type(expression, ty)
    return expression


def set_instrument(vm: relax.VirtualMachine, instrument: object) -> None:
    """None removes the instrument, which is only safe between calls. TVM takes a factory's name,
    and this factory returns a null function."""
    builtin(NOTHING)  # an instrument that could not be removed must not be set
    with _using("VirtualMachine._set_instrument"):
        vm._set_instrument(NOTHING if instrument is None else instrument)


def idle_instrument() -> Callable[..., object]:
    """A native function that takes any arguments and does no harm."""
    return builtin("vm.builtin.make_tuple")


def calls_function(executable: object, name: str) -> bool:
    with _using("Executable.has_function"):
        module = executable.mod if isinstance(executable, tvm.runtime.Executable) else executable
        return isinstance(module, tvm.runtime.Module) and bool(module["has_function"](name))


def attributes_of(attributes: tvm.ir.Attrs) -> dict[str, Any]:
    if isinstance(attributes, tvm.ir.DictAttrs):
        return dict(attributes.items())
    with _using("Attrs.__tvm_ffi_type_info__"):
        fields = getattr(type(attributes).__tvm_ffi_type_info__, "fields", None) or ()
        return {field.name: getattr(attributes, field.name) for field in fields}
