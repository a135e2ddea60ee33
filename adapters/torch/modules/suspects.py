"""Finds the inputs and weights that a rule dumps beside the tensor that it fires on."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.measure import tensors
from debug_agent.adapters.torch.measure.shards import local_part
from debug_agent.adapters.torch.measurer import Piece
from debug_agent.adapters.torch.native._visits import Visits


def causes(
    visits: Visits,
    weights_of: Callable[[sdk.Site], Iterable[tuple[str, Tensor]]],
    seen: sdk.Observation,
) -> Iterator[sdk.Cause]:
    site, readings = seen.site, seen.stamp.readings
    for path, tensor, version, seq, time in visits.inputs_of(site, seen.call):
        if tensors.can_copy(tensor) and compat.version_of(tensor) == version:
            stamp = sdk.Stamp(readings, seq, time)
            yield _cause(stamp, site, "input", path, seen.call, Piece(tensor))
    for path, weight in weights_of(site) if seen.key.tensor != "weight" else ():
        piece = Piece(*(local_part(weight) or (weight, None)))
        yield _cause(seen.stamp, site, "weight", path, 0, piece)


def _cause(
    stamp: sdk.Stamp, site: sdk.Site, kind: str, path: str, call: int, piece: Piece
) -> sdk.Cause:
    layout = tensors.DTYPE_NAMES[piece.tensor.dtype], tensors.shape_of(piece.tensor), piece.shard
    return sdk.Cause(stamp, sdk.TensorKey(site.name, kind, path, "forward", *layout), call, piece)
