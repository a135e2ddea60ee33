"""Small models and measurements that the torch_xla tests share."""

import contextlib
import sys

import torch
import torch_xla
from torch import nn
from torch_xla.core import xla_model
from torch_xla.debug import metrics


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.ReLU(inplace=True), nn.Linear(width, 2))


def here(offset=0):
    """`file:line` of the caller, or of a line near it."""
    frame = sys._getframe(1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def _count(metric):
    return (metrics.metric_data(metric) or [0])[0]


@contextlib.contextmanager
def counted():
    """What torch_xla's runtime says it executed and compiled inside the block."""
    torch_xla.sync(wait=True)
    before, counts = (_count("ExecuteTime"), _count("CompileTime")), {}
    yield counts
    xla_model.wait_device_ops()
    counts["execution"] = _count("ExecuteTime") - before[0]
    counts["compilation"] = _count("CompileTime") - before[1]
