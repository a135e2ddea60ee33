"""The names of release 0.1.0. Loaded with the first old module that an adapter imports."""

from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from debug_agent.adapters import sdk
from debug_agent.adapters.core.base.budget import Lease
from debug_agent.adapters.core.model.clock import Clock
from debug_agent.adapters.core.model.identity import IdentityResolver


class _Copy(sdk.TensorAccess):
    def copy(self, tensor: NDArray[Any]) -> NDArray[Any]:
        return tensor


def _shot(
    self: sdk.Recorder, order: Any, site: sdk.Site, subject: Any, call: int, stamp: Any = None
) -> sdk.Observation:
    slot, stamp = site.slots[subject[1:4]], stamp or self.stamp()
    stamp.readings.count(order.gate, slot)
    return sdk.Observation(stamp, order, site, slot, subject, call)


def _stats(
    self: Any, order: Any, subject: Any, call: int, packed: bytes, stamp: Any = None
) -> None:
    site = self._sites._names[subject.site]
    self.tensors.add_summary(_shot(self, order, site, subject, call, stamp), packed)


def _lease(self: Any, shot: sdk.Observation, size: int) -> Any:
    """Old adapters also ask for `keeps_nonfinite`, whose copies count against `hold_bytes`."""
    return (
        self.tensors.lease(shot, size) if shot.request.needs_value else Lease.take(self.budget, 0)
    )


def _value(self: Any, shot: sdk.Observation, array: Any, lease: Lease, extras: Any = ()) -> None:
    self.tensors.add_value(shot, lease, (array, extras))
    if shot.request.keeps_nonfinite and not np.isfinite(array).all():
        self.tensors.hold(_Copy(), shot, array)


class _Adapter(sdk.Adapter):
    def __init__(self, runtime: sdk.Runtime) -> None:
        super().__init__(runtime)
        vars(runtime.recorder)["tensors"] = runtime.tensors


def _forward(cls: type, **paths: str) -> None:
    for old, path in paths.items():
        setattr(cls, old, property(attrgetter(path)))


_STEPS = ("wake", "signal", "model_called", "in_step", "closed", "dormant", "plan", "offered")
_forward(sdk.Runtime, **{name: f"steps.{name}" for name in _STEPS}, begin_step="steps.begin")
_forward(sdk.Runtime, launch="resolver", discovers="sites.discovers")
_forward(sdk.Runtime, list_sites="recorder.list_sites")
_forward(sdk.Recorder, summary="tensors.add_summary", lose_summary="tensors.lose_summary")
_forward(sdk.Recorder, lose_value="tensors.lose_value")
_forward(sdk.Site, watch="request", standing="coverage.may_activate")
_forward(sdk.Site, watch_ops="coverage.ops_requested", standing_ops="coverage.ops_may_activate")
_forward(sdk.SiteRequest, orders="tensors")
_forward(sdk.Observation, order="request", subject="key")
_forward(Clock, moment="current")

_ADDED: dict[type, dict[str, object]] = {
    sdk.Recorder: {"shot": _shot, "stats": _stats, "lease": _lease, "value": _value},
    sdk.ProbeState: {"trouble": sdk.ProbeState.skip_reason},
    sdk.TensorRequest: {
        "only_stats": property(lambda r: r.stats and not (r.needs_python or r.judged)),
        "explain": lambda request, trouble: sdk.explain_skip(request.probes, trouble),
    },
}
for _cls, _members in _ADDED.items():
    for _name, _member in _members.items():
        setattr(_cls, _name, _member)

RENAMED: dict[str, dict[str, object]] = {
    "adapter": {"Adapter": _Adapter},
    "clock": {"Moment": sdk.StepRef},
    "identity": {"Launch": IdentityResolver},
    "notes": {"store_note": lambda runtime, key, value: runtime.notes.store(key, value)},
    "plan": {"Graph": sdk.ListingOptions},
    "probes": {"Order": sdk.TensorRequest, "Watch": sdk.SiteRequest},
    "recorder": {"Shot": sdk.Observation},
    "report": {"build_report": lambda runtime: runtime.reporter.build()},
    "rows": {"Subject": sdk.TensorKey, "subject_of": sdk.TensorKey},
}
