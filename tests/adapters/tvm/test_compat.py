"""Each private part of TVM that the adapter relies on."""

import inspect
import sys

import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn

from debug_agent.adapters.tvm import compat
from tests.adapters.tvm.building import Mlp, export, forward, instructions, machine


def test_an_instrument_can_be_removed_or_left_idle():
    vm = machine(export(Mlp(), rows="rows"))
    expected, seen = forward(vm), []
    for other in (None, compat.idle_instrument()):
        compat.set_instrument(vm, lambda *args: seen.append(args))
        compat.set_instrument(vm, other)
        assert (forward(vm) == expected).all()
    assert not seen


def test_bookkeeping_is_all_that_a_vm_calls_besides_kernels():
    vm = machine(export(Mlp(), rows="rows"))
    names = instructions(vm, lambda: forward(vm))
    assert names.count(compat.ALLOCATE) == 5
    kernels = [name.rstrip("1") for name in names if not name.startswith(compat.BOOKKEEPING)]
    assert kernels == ["transpose", "matmul", "relu", "transpose", "matmul"]


def test_the_names_behind_debug_calls():
    mod = export(Mlp(nn.print_), debug=True)
    executable = tvm.compile(mod, "llvm")
    assert compat.calls_function(executable, compat.DEBUG_CALL)
    assert compat.calls_function(executable.mod, compat.EFFECT_SETUP)
    assert not compat.calls_function(executable, "absent")
    assert compat.DEBUG_PRINT in str(mod)
    with pytest.raises(RuntimeError, match=compat.NO_DEBUG_MODE):
        export(Mlp(nn.print_))


def test_expressions_their_identities_types_and_attributes():
    variable = relax.Var("x", relax.TensorType([2], "float32"))
    again = compat.expression_of(nn.Tensor(_expr=variable))
    assert compat.identity(again) == compat.identity(variable) != compat.identity(variable.ty)
    assert compat.typed(relax.SeqExpr([], variable), variable.ty).ty.same_as(variable.ty)
    assert compat.attributes_of(relax.op.nn.softmax(variable, axis=0).attrs) == {"axis": 0}


def test_the_torch_importer_keeps_its_values():
    import tvm.relax.frontend.torch  # noqa: F401

    importer = sys.modules[compat.TORCH_IMPORTER].ExportedProgramImporter
    assert importer().env == {}
    assert list(inspect.signature(importer.from_exported_program).parameters)[1] == (
        "exported_program"
    )
