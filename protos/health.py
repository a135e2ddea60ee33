"""The figures of a layer's health. Each is declared and computed here, once: for `health` and the
page from stored rows, and for rules from a step's readings."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from debug_agent.protos.arrays import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Column = NDArray[Any]
    Values = NDArray[np.float64]

_ROUTER = re.compile(r"rout|gat(e|ing)$", re.IGNORECASE)


@dataclass(frozen=True)
class Tensors:
    """Measured tensors, as columns of one length. A shard that is replicated is listed once.

    A figure gives a value for each group, which is one site in one step. That value is NaN if
    nothing in the group defines it, and infinite if a tensor that it is made of is not finite.
    """

    groups: int
    group: Column
    call: Column
    path: Column
    """A number for each path."""
    array: Column
    """A number that only the shards of one array share."""
    is_divisor: Column
    summary: Mapping[str, Column]
    """By the name of a `Summary`'s field."""
    owners: Column
    bins: Column
    counts: Column
    """The histograms, end to end. `owners` gives the tensor that each bin belongs to."""
    experts: Column
    """For a router's choices, how many experts there are."""


class Figure(NamedTuple):
    title: str
    compute: Callable[[Tensors], Values]
    tensors: tuple[str, ...]
    """The kinds of tensor that can give it, the best first."""
    needs: str
    """What a model must have to give it."""
    divisor: str = ""
    """A kind of tensor that it needs as well, as the step begins."""
    action: str = "stats"
    reads_dtype: Callable[[str], bool] = lambda dtype: True
    of_routers: bool = False
    """Whether it reads only the output that `find_router` names."""
    limit: float = math.inf
    """A value above this is an outlier in any model."""
    least: float = 0.0
    """A value below this is no outlier for being larger than others."""
    may_vanish: bool = False
    """Whether a value that is far smaller than that of other layers is an outlier too."""


class Router(NamedTuple):
    path: str
    """The output that holds the chosen experts."""
    experts: int | None
    """None if only the largest index that has been chosen can tell."""


def find_router(
    site: str, site_type: str, outputs: Mapping[str, tuple[str, Sequence[int]]]
) -> Router | None:
    """Given a site's outputs by path, each with its dtype and shape.

    A collapsed router never names its last experts, so they are counted by the width of its logits.
    Only a site that is called a router or gate is trusted to return logits: a whole block returns
    hidden states of the same rank.
    """
    shapes = {path: tuple(shape) for path, (dtype, shape) in outputs.items() if "int" in dtype}
    if not shapes:
        return None
    # Beside the choices, some routers return a short list of the tokens that each expert has got.
    path = max(sorted(shapes), key=lambda path: math.prod(shapes[path]))
    chosen = shapes[path]
    is_named = _ROUTER.search(site.rpartition(".")[2]) or _ROUTER.search(site_type)
    tokens = chosen[:-1] if len(chosen) > 1 else chosen
    widths = [
        shape[-1]
        for dtype, shape in outputs.values()
        if "float" in dtype and len(shape) > 1 and math.prod(shape) > math.prod(chosen)
        if math.prod(shape[:-1]) in (math.prod(tokens), math.prod(chosen))
    ]
    return Router(path, min(widths) if is_named and widths else None)


def _reduce(function: Any, into: int, places: Column, values: Column, start: float = 0) -> Values:
    result = np.full(into, start, np.float64)
    with np.errstate(all="ignore"):  # the program may have asked NumPy to raise
        function.at(result, places, np.asarray(values, np.float64))
    return result


def _quotient(above: Values, below: Values) -> Values:
    with np.errstate(all="ignore"):
        return np.where(np.isinf(below), np.inf, np.where(below > 0, above / below, np.nan))


def _norms_by_call(tensors: Tensors, *, paired: bool) -> tuple[Column, Values, Values]:
    """For each call of each group: the group, the norm of its parameters, and that of the divisors.

    Calls stay apart, since they may be layers that a scan has stacked, or a sum that is growing.
    """
    summary = tensors.summary
    calls, paths = tensors.call.max(initial=0) + 1, tensors.path.max(initial=0) + 1
    sizes = np.where(summary["nan"] + summary["inf"] > 0, np.inf, np.nan_to_num(summary["l2"]))
    whole = _reduce(np.hypot, len(sizes), tensors.array, sizes)[tensors.array]
    keys = (tensors.group * calls + tensors.call) * paths + tensors.path
    keys, parameter = np.unique(keys, return_inverse=True)
    # Data-parallel ranks hold the same values, so of their arrays only the largest counts.
    own, divisor = (
        _reduce(np.fmax, len(keys), parameter[rows], whole[rows], np.nan)
        for rows in (~tensors.is_divisor, tensors.is_divisor)
    )
    known = ~np.isnan(own + divisor if paired else own)
    keys, call = np.unique(keys[known] // paths, return_inverse=True)
    own, divisor = (_reduce(np.hypot, len(keys), call, norms[known]) for norms in (own, divisor))
    return keys // calls, own, divisor


def _norm(tensors: Tensors) -> Values:
    group, norms, _ = _norms_by_call(tensors, paired=False)
    return _reduce(np.fmax, tensors.groups, group, norms, np.nan)


def _relative_norm(tensors: Tensors) -> Values:
    """A parameter that no optimizer holds has no update, and must not dilute the ratio."""
    group, norms, divisors = _norms_by_call(tensors, paired=True)
    return _reduce(np.fmax, tensors.groups, group, _quotient(norms, divisors), np.nan)


def _share_of_zeros(tensors: Tensors) -> Values:
    counts = (tensors.summary[field] for field in ("zeros", "numel"))
    return _quotient(*(_reduce(np.add, tensors.groups, tensors.group, n) for n in counts))


def _largest(tensors: Tensors) -> Values:
    summary = tensors.summary
    values = np.where(summary["nan"] + summary["inf"] > 0, np.inf, summary["max"])
    return _reduce(np.fmax, tensors.groups, tensors.group, values, np.nan)


def _underflow_share(tensors: Tensors) -> Values:
    from debug_agent.protos.histogram import FORMATS

    nonzero, group = tensors.bins != 0, tensors.group[tensors.owners]
    lost = nonzero & (np.abs(tensors.bins) <= FORMATS["float16"].rounds_to_zero)
    totals = (_reduce(np.add, tensors.groups, group[b], tensors.counts[b]) for b in (lost, nonzero))
    return _quotient(*totals)


def _imbalance(tensors: Tensors) -> Values:
    from debug_agent.protos.histogram import VALUES

    # Negative indices stand for dropped tokens. Past `VALUES`, experts share one bin.
    experts = tensors.experts[tensors.owners]
    known = (tensors.bins >= 0) & (tensors.bins < experts) & (experts <= VALUES)
    cells = tensors.group[tensors.owners[known]] * VALUES + tensors.bins[known].astype(np.int64)
    keys, cell = np.unique(cells, return_inverse=True)
    loads, group = _reduce(np.add, len(keys), cell, tensors.counts[known]), keys // VALUES
    busiest, total = (_reduce(f, tensors.groups, group, loads) for f in (np.maximum, np.add))
    count = _reduce(np.maximum, tensors.groups, tensors.group, tensors.experts)
    return _quotient(busiest * count, total)


def _can_underflow(dtype: str) -> bool:
    """In a type as narrow as float16, what was too small is zero already, like any other zero."""
    return dtype in ("bfloat16", "float32", "float64")


HEALTH_FIGURES = {
    "grad_norm": Figure(
        "the L2 norm of the parameters' gradients",
        _norm,
        ("unclipped_grad", "weight_grad"),
        "a parameter that is trained",
        may_vanish=True,
    ),
    "update_ratio": Figure(
        "the L2 norm of the update over that of the weights",
        _relative_norm,
        ("update",),
        "a parameter that an optimizer updates",
        divisor="weight",
        limit=0.1,
        may_vanish=True,
    ),
    "dead_share": Figure(
        "the share of units that are zero for a whole batch",
        _share_of_zeros,
        ("unit_peaks",),
        "an output of floats",
        limit=0.5,
        least=0.25,
    ),
    "underflow_share": Figure(
        "the share of nonzero values that float16 would round to zero",
        _underflow_share,
        ("grad", "weight_grad", "unclipped_grad", "output"),
        "such a tensor in a type wider than float16",
        action="histogram",
        reads_dtype=_can_underflow,
        least=0.25,
    ),
    "attention_logit": Figure(
        "the largest attention logit",
        _largest,
        ("attention_logits",),
        "an attention that is recognised",
        limit=50,
        least=25,
    ),
    "expert_imbalance": Figure(
        "the busiest expert's load over the mean load",
        _imbalance,
        ("output",),
        "a router that returns the chosen experts as integers",
        action="histogram",
        of_routers=True,
        limit=3,
    ),
}
