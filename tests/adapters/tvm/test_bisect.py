"""`bisect` on TVM, whose legalization of an op, or whose pipeline, is altered."""

from contextlib import contextmanager
from unittest import mock

import pytest
import tvm
from tvm import relax, topi
from tvm.relax.backend.cpu_generic import pipeline
from tvm.relax.dpl import is_op, rewrite_call, wildcard

from tests.adapters.bisect import planted

pytestmark = planted.pytestmark


@contextmanager
def wrong_lowering():
    def legalize(builder, call):
        return builder.call_te(lambda x: topi.atan(x) * planted.SKEW, call.args[0])

    op = tvm.ir.Op.get("relax.atan")
    right = op.get_attr("FLegalize")
    op.reset_attr("FLegalize")
    op.set_attr("FLegalize", legalize)
    try:
        yield
    finally:
        op.reset_attr("FLegalize")
        op.set_attr("FLegalize", right)


def wrong_fusion():
    """Adds a pass that replaces two ops with one, which is not their product."""
    x = wildcard()
    pattern = is_op("relax.atan")(is_op("relax.sigmoid")(x))

    @relax.transform.function_pass(opt_level=0)
    def fuse(function, _module, _context):
        return rewrite_call(pattern, lambda _, found: relax.op.sigmoid(found[x]), function)

    right = pipeline.legalize_passes
    return mock.patch.object(pipeline, "legalize_passes", lambda target: [fuse, *right(target)])


@pytest.mark.parametrize("position", planted.POSITIONS)
def test_a_wrong_lowering_is_found(position):
    planted.check_position("tvm", wrong_lowering, position)


def test_the_unaltered_model_gives_no_finding():
    planted.check_unaltered("tvm")


def test_an_awkward_model_gives_no_finding():
    planted.check_awkward("tvm")


def test_inherited_error_is_told_apart_and_the_reproducer_reproduces(tmp_path):
    planted.check_inheritance_and_reproducer("tvm", wrong_lowering, tmp_path / "out")


def test_a_fault_that_needs_fusion_is_found(tmp_path):
    planted.check_fused("tvm", wrong_fusion, tmp_path / "out")
