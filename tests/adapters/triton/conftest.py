"""The Triton kernel runs in its interpreter, on CPU tensors. torch_xla's environment has Triton."""

import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # read when the kernel is imported

from tests.adapters.triton.simulated import Gpu


@pytest.fixture
def gpu(monkeypatch):
    """Ask for it before attaching."""
    monkeypatch.setenv("DEBUG_AGENT_PORTABLE", "1")
    return Gpu(monkeypatch)
