"""Runs a module with torch.compile's default backend."""

from collections.abc import Callable, Sequence

import torch


def build(
    module: torch.nn.Module, inputs: list[torch.Tensor]
) -> Callable[..., Sequence[torch.Tensor]]:
    # `forward` has a code object of its own, and with it its own limit on recompiles.
    # The graph cache's key leaves out lowerings, so it would hide one that was just fixed.
    return torch.compile(
        module.forward, fullgraph=True, dynamic=False, options={"fx_graph_cache": False}
    )
