"""`bisect` on torch_xla's device and through StableHLO, with the XLA kernel of an op replaced."""

from contextlib import contextmanager

import pytest
import torch
import torch_xla

from tests.adapters.bisect import planted

pytestmark = [planted.pytestmark, pytest.mark.filterwarnings("ignore:(?s).*Overriding a previous")]


@pytest.fixture(params=["xla", "stablehlo"])
def backend(request):
    return request.param


@contextmanager
def wrong_lowering(when=lambda _: True):
    def atan(x):
        right = torch.atan2(x, torch.ones_like(x))
        return right * planted.SKEW if when(x) else right

    torch.zeros(1, device=torch_xla.device())  # its own kernels are registered on first use
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("atan", atan, "XLA", allow_override=True)
        yield


def wrong_fusion():
    """Wrong only where the operand is computed in the same graph, not read from the device."""
    return wrong_lowering(lambda x: "aten::sigmoid" in torch_xla._XLAC._get_xla_tensors_text([x]))


@pytest.mark.parametrize("position", planted.POSITIONS)
def test_a_wrong_lowering_is_found(backend, position):
    planted.check_position(backend, wrong_lowering, position)


def test_the_unaltered_model_gives_no_finding(backend):
    planted.check_unaltered(backend)


def test_an_awkward_model_gives_no_finding(backend):
    planted.check_awkward(backend)


def test_inherited_error_is_told_apart_and_the_reproducer_reproduces(backend, tmp_path):
    planted.check_inheritance_and_reproducer(backend, wrong_lowering, tmp_path / "out")


def test_a_fault_that_needs_fusion_is_found(backend, tmp_path):
    planted.check_fused(backend, wrong_fusion, tmp_path / "out")
