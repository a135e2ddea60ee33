"""Autograd's saved operands are read, but never through a hook of the program's."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from debug_agent.adapters.core.base.patches import Patches
from debug_agent.adapters.torch.training.operands import Operands


@pytest.fixture
def operands():
    yield Operands(patches := Patches())
    patches.undo()


def test_only_operands_without_hooks_are_read(operands):
    x, unpacked = torch.ones(2, requires_grad=True), []
    with saved_tensors_hooks(torch.clone, lambda kept: unpacked.append(kept) or kept):
        hooked = (x + 1).log()
        assert operands.of(hooked.grad_fn) is None
    plain = (x + 2).log()
    assert operands.of(hooked.grad_fn) is None
    assert operands.of(plain.grad_fn)["self"].tolist() == [3, 3]
    assert unpacked == []


def test_operands_that_autograd_refuses(operands):
    x = torch.ones(2, requires_grad=True) + 1
    result = x.log()
    x.add_(1)
    assert operands.of(result.grad_fn) is None


def test_a_constant_factor_on_either_side(operands):
    x = torch.ones((), requires_grad=True)
    products = x * 1024, torch.tensor(8.0) * x, x * x, x + 2
    assert [operands.constant_factor(y.grad_fn) for y in products] == [1024, 8, None, None]
