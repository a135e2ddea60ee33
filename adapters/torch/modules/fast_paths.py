"""Keeps our hooks from changing which kernels run.

In evaluation, `nn.TransformerEncoderLayer` runs as one fused op, unless it finds a hook on any of
its `modules()`. The two paths differ in their last bits, and in how they read a mask. While we are
attached, that search skips the modules whose only hooks are ours. No other layer of PyTorch's looks
for hooks, and calling the layer still runs them.
"""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from debug_agent.adapters.sdk import Guard, Patches, Site, explain_skip
from debug_agent.adapters.torch.modules.hooks import has_user_hooks

FUSED = (
    "in evaluation, nn.TransformerEncoderLayer runs as one fused op, and the modules and ops "
    "inside it cannot be seen; torch.backends.mha.set_fastpath_enabled(False) turns that off"
)
_OF_CALLS = frozenset({"input", "output", "unit_peaks", "attention_logits"})

Modules = Callable[..., Iterator[nn.Module]]


def keep_fast_paths(
    patches: Patches, guard: Guard, site_of: Callable[[nn.Module], Site | None]
) -> None:
    searching = vars(nn.modules.transformer)

    def make(original: Modules) -> Modules:
        @wraps(original)
        def modules(layer: nn.Module, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
            found = original(layer, *args, **kwargs)
            if is_compiling() or sys._getframe(1).f_globals is not searching:
                return found
            inside = list(found)
            with guard:
                hooked = list(filter(has_user_hooks, inside))
                if not hooked and not _needs_gradients(layer):
                    _explain(list(filter(None, map(site_of, inside))), site_of(layer))
                return iter(hooked)
            return iter(inside)

        return modules

    patches.replace(nn.TransformerEncoderLayer, "modules", make)


def _needs_gradients(layer: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())


def _explain(sites: list[Site], layer: Site | None) -> None:
    for site in sites:
        if site is layer:
            continue
        if (request := site.request) is not None:
            explain_skip(request.trace + request.name, FUSED)
            for kind in _OF_CALLS.intersection(request.tensors):
                explain_skip(request.tensors[kind].probes, FUSED)
        if site.coverage.ops_requested:
            explain_skip((s for s in site.probes if s.probe.selector.chooses_ops), FUSED)
