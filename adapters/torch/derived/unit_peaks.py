"""The tensor `unit_peaks`: for each unit of a module's output, its largest magnitude."""

import sys
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda.taps import TapTensor
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.shards import Parts, local_part
from debug_agent.adapters.torch.measurer import CAPTURING, Measurer
from debug_agent.adapters.torch.native._visits import Visits

KIND = "unit_peaks"
NOT_DENSE = "unit_peaks needs a dense output of 16 bits or more, that is not a pending sum"
UNDER_SPMD = "unit_peaks is not measured under torch_xla's SPMD, where it would add a collective"

_CHANNELS = "out_channels", "num_features", "num_channels"
_FEATURES = "out_features", "embedding_dim", "embed_dim", "hidden_size", "normalized_shape"


class UnitPeaks:
    def __init__(
        self, visits: Visits, measurer: Measurer, around: Callable[[sdk.Site], Iterable[nn.Module]]
    ) -> None:
        """`around` gives the modules whose units a site's output may have, the likeliest first."""
        self._around = around
        self._visits = visits
        self._measurer = measurer
        self._axes: dict[tuple[int, int], int] = {}
        """By slot and `dim()`. Chosen once, since a sequence length may come to equal a width."""

    def record(self, site: sdk.Site, output: object) -> None:
        if site.request is None or (request := site.request.tensors.get(KIND)) is None:
            return
        if compat.in_backward():  # where a checkpoint only repeats the forward pass
            return
        for path, tensor in sdk.leaves(output, Tensor):
            if isinstance(tensor, compat.FakeTensor):
                continue
            if isinstance(tensor, TapTensor) or self._measurer.is_captured(tensor):
                sdk.explain_skip(request.probes, CAPTURING)
            elif tensor.device.type == "xla" and sys.modules["torch_xla.runtime"].is_spmd():
                sdk.explain_skip(request.probes, UNDER_SPMD)
            elif tensor.is_nested:
                sdk.explain_skip(request.probes, NOT_DENSE)
            elif tensor.is_floating_point() and tensor.dim() and tensor.numel():
                self._record(request, site, site.slots[KIND, path, "forward"], tensor)

    def _record(
        self, request: sdk.TensorRequest, site: sdk.Site, slot: int, tensor: Tensor
    ) -> None:
        if (key := (slot, tensor.dim())) not in self._axes:
            self._axes[key] = unit_axis(tensor.shape, self._around(site))
        axis, (local, shard) = self._axes[key], local_part(tensor) or (tensor, None)
        if local is not tensor and shard is None:
            sdk.explain_skip(request.probes, NOT_DENSE)
            return
        if shard is not None:  # peaks over a part of the batch are that rank's own
            has_all_rows = local.numel() * tensor.shape[axis] == tensor.numel() * local.shape[axis]
            units = shard._replace(offset=(shard.offset[axis],), global_shape=(tensor.shape[axis],))
            shard = units if has_all_rows else None
        reduce = partial(self._reduce, request, site, slot, axis, shard)
        if type(local) in self._measurer.in_flight.unwrap:
            self._measurer.in_flight.read(local, reduce, request.probes)
        elif local.numel():
            reduce(local)

    def _reduce(
        self,
        request: sdk.TensorRequest,
        site: sdk.Site,
        slot: int,
        axis: int,
        shard: sdk.Shard | None,
        tensor: Tensor,
    ) -> None:
        if not tensors.can_copy(compat.untransformed(tensor)) or tensor.itemsize == 1:
            sdk.explain_skip(request.probes, NOT_DENSE)
            return
        if compat.is_transformed(tensor):  # only `vmap` knows where its batch lies
            with compat.undispatched(), compat.grad_mode(False):
                tensor, axis = compat.untransformed(_peaks(tensor, axis)), -1
        with compat.unobserved():
            peaks = _peaks(tensor, axis)
        found = peaks if shard is None else Parts([(peaks, shard)])
        self._visits.record_next(request, site, slot, found)


def unit_axis(shape: torch.Size, modules: Iterable[nn.Module]) -> int:
    """A ReLU's output does not say whether a convolution or a Linear has made it. So the first
    layer whose width fits the shape decides; without one, it is the last axis."""
    for module in modules:
        sizes = vars(module)
        if any(sizes.get(name) in (shape[-1], (shape[-1],)) for name in _FEATURES):
            break
        kernel = sizes.get("kernel_size")
        axis = len(shape) - len(kernel) - 1 if isinstance(kernel, tuple) else 1
        if 0 <= axis < min(len(shape), 2) and any(sizes.get(n) == shape[axis] for n in _CHANNELS):
            return axis
    return len(shape) - 1


def _peaks(tensor: Tensor, axis: int) -> Tensor:
    """By two reductions, since `abs` would copy the tensor."""
    rows = tensor.detach().movedim(axis, -1)[None]
    others = tuple(range(rows.dim() - 1))
    return torch.maximum(rows.amax(others).abs(), rows.amin(others).abs())
