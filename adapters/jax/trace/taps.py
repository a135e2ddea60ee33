"""The two primitives that tracing leaves in a jaxpr, and their rule for each transform.

`sink` observes a value and has no result, so later ops are unchanged. `hook` is an identity whose
transpose sinks the cotangent. Both lower to nothing unless `compiler` has rewritten them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
from jax.extend.core import Effect, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from debug_agent.adapters.jax import compat
from debug_agent.adapters.sdk import Site

T = TypeVar("T")


@dataclass(eq=False, frozen=True)
class Visit:
    """One traced call of a site. Transforms and loops may run it any number of times."""

    run_now: Callable[["Tap", jax.Array], None] | None = None
    """Records a concrete array, when the tap runs outside `jit`."""
    site: Site | None = None
    """Set by `inspect`. Other sites are named by the scopes around them."""
    extras: tuple[Any, ...] = ()
    """The extra arguments of `inspect`, with `FROM_DEVICE` in place of each array."""


FROM_DEVICE = object()

NOTE = "note"
"""The `tensor` of a tap whose value is stored as a note; its `path` is the note's key."""
PARAMETER_TENSORS = frozenset(
    {"weight", "weight_grad", "unclipped_grad", "update", "optimizer_state", "buffer"}
)


@dataclass(frozen=True)
class Tap:
    visit: Visit
    tensor: str
    """A kind of tensor that a probe can ask for, "extra", `NOTE`, or one of `marks.MARKS`."""
    path: str
    phase: str = "forward"
    edge: str = ""
    """`start` or `end` if this tap also marks that end of the site's span."""
    order: tuple[int, ...] = ()
    """The permutation of dimensions to apply before recording; empty for none."""
    shared_gate: int = 0
    """For the tap that all sites share outside `jit`: the bits of a gate that it must obey."""
    nearer: tuple[Site, ...] = ()
    """For a parameter: the sites inside this one that hold it too. Their probes get it there."""
    is_replaced: bool = False
    """For a weight from before the update: whether the program also returns the new weight."""
    unit_axis: int = -1
    """For an output: where its units lie, counted from the end, which `vmap` does not change."""

    @property
    def is_weak(self) -> bool:
        """A weak tap never keeps a value alive that the program would not compute without it."""
        return self.visit.site is None

    def __repr__(self) -> str:
        return f"{self.visit.site.name + ':' if self.visit.site else ''}{self.tensor}[{self.path}]"


def reordered(items: Sequence[T], order: Sequence[int]) -> list[T]:
    """Permutes per-dimension `items` by a `Tap.order`."""
    return [*(items[axis] for axis in order), *items[len(order) :]]


def with_last(order: Sequence[int], rank: int, axis: int) -> tuple[int, ...]:
    """A `Tap.order` that does what `order` does, and then moves `axis` to the end."""
    axes = reordered(range(rank), order)
    axes.append(axes.pop(axis))
    return () if axes == sorted(axes) else tuple(axes)


class TapEffect(Effect):
    def __str__(self) -> str:
        return "Tap"


TAP = TapEffect()
compat.allow_everywhere(TapEffect)

sink_p = Primitive("debug_agent_sink")
sink_p.multiple_results = True
sink_p.def_effectful_abstract_eval(lambda x, *, tap: ([], {TAP}))
mlir.register_lowering(sink_p, lambda ctx, x, *, tap: [])


def _sink_now(x: Any, *, tap: Tap) -> list[Any]:
    if tap.visit.run_now is not None:
        tap.visit.run_now(tap, x)
    return []


def _sink_jvp(primals: Sequence[Any], _: object, *, tap: Tap) -> tuple[list[Any], list[Any]]:
    return sink_p.bind(*primals, tap=tap), []


def _sink_batch(xs: Sequence[Any], axes: Sequence[int], *, tap: Tap) -> tuple[list[Any], list[Any]]:
    """Notes that the batch axis goes first. A transpose here would copy even with the gate shut."""
    (x,), (batch,) = xs, axes
    order = (batch, *(axis + (axis >= batch) for axis in tap.order or range(x.ndim - 1)))
    return sink_p.bind(x, tap=replace(tap, order=() if list(order) == sorted(order) else order)), []


def _sink_remat(
    _policy: object, unknown: Sequence[bool], recomputed: Sequence[bool], eqn: JaxprEqn
) -> tuple[Any, ...]:
    """A value that the policy saves is not recomputed, and so is recorded once."""
    if unknown[0]:
        return None, eqn, [], [], [] if recomputed[0] else list(eqn.invars)
    tap = eqn.params["tap"]
    again = eqn.replace(params={"tap": replace(tap, phase="recompute")})
    return eqn, again if recomputed[0] and tap.phase == "forward" else None, [], [], []


sink_p.def_impl(_sink_now)
ad.primitive_jvps[sink_p] = _sink_jvp
ad.primitive_transposes[sink_p] = lambda cotangents, x, *, tap: [None]
batching.primitive_batchers[sink_p] = _sink_batch
compat.on_remat(sink_p, _sink_remat)

hook_p = Primitive("debug_agent_hook")
hook_p.def_impl(lambda x, **_: x)
hook_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(hook_p, lambda ctx, x, **_: [x])


def _hook_jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, tap: Tap, linear: bool
) -> tuple[Any, Any]:
    """Moves the hook to the innermost derivative's tangent; outer derivatives leave it there."""
    if linear:
        return hook_p.bind(primals[0], tap=tap, linear=True), tangents[0]
    return primals[0], hook_p.bind(tangents[0], tap=tap, linear=True)


def _hook_transpose(cotangent: Any, _: object, *, tap: Tap, linear: bool) -> list[Any]:
    if type(cotangent) is not ad.Zero:
        sink_p.bind(cotangent, tap=tap)
    return [cotangent]


ad.primitive_jvps[hook_p] = _hook_jvp
ad.primitive_transposes[hook_p] = _hook_transpose
batching.primitive_batchers[hook_p] = lambda xs, axes, **p: (hook_p.bind(xs[0], **p), axes[0])
