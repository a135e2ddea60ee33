"""`bisect` on Inductor, whose table of lowerings is altered."""

from unittest import mock

import pytest
import torch
from torch._inductor import ir
from torch._inductor.lowering import lowerings

from tests.adapters.bisect import planted

pytestmark = planted.pytestmark
aten = torch.ops.aten


def wrong_lowering(when=lambda _: True):
    right = lowerings[aten.atan.default]

    def atan(x):
        return lowerings[aten.mul.Tensor](right(x), planted.SKEW) if when(x) else right(x)

    return mock.patch.dict(lowerings, {aten.atan.default: atan})


def wrong_fusion():
    """Wrong only where the operand is computed in the same loop, not read from a buffer."""
    return wrong_lowering(lambda x: isinstance(x.data.data, ir.Pointwise))


@pytest.mark.parametrize("position", planted.POSITIONS)
def test_a_wrong_lowering_is_found(position):
    planted.check_position("inductor", wrong_lowering, position)


def test_the_unaltered_model_gives_no_finding():
    planted.check_unaltered("inductor")


def test_an_awkward_model_gives_no_finding():
    planted.check_awkward("inductor")


def test_inherited_error_is_told_apart_and_the_reproducer_reproduces(tmp_path):
    planted.check_inheritance_and_reproducer("inductor", wrong_lowering, tmp_path / "out")


def test_a_fault_that_needs_fusion_is_found(tmp_path):
    planted.check_fused("inductor", wrong_fusion, tmp_path / "out")
