"""Records what our hooks see while a CUDA graph is captured. No hook runs in a replay, so the
script repeats their work around each replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.cuda.taps import ONLY_STATISTICS, Tap, Taps

NO_TAP = (
    "a CUDA graph was captured without a tap at {}; match it, with a disabled probe if you like, "
    "or with [compile] arm, before the capture"
)
Record = Callable[[sdk.TensorRequest, sdk.Site, int, int, Tap], None]


class Script:
    """A replay is at most one step. The script keeps no model or optimizer alive."""

    def __init__(self, steps: sdk.Steps, recorder: sdk.Recorder, taps: Taps | None) -> None:
        self.taps = taps
        self.no_taps_reason = ""
        self.before: list[Callable[[], None]] = []
        """For compiled graphs, whose taps know their sites only when they are called."""
        self.armed: dict[sdk.Site, frozenset[str]] = {}
        """The sites of the captured models, and which kinds of tensor would have got a tap."""
        self.model: tuple[Callable[[], object], str] | None = None
        self.ends: dict[tuple[str, int], Callable[[], object]] = {}
        """The captured step signals: a weak reference to each owner, by source and owner's id."""
        self._steps = steps
        self._recorder = recorder
        self._values: list[Callable[[], None]] = []
        self._tensors: list[tuple[sdk.Site, int, int, Tap]] = []
        self._calls: defaultdict[sdk.Site, dict[int, int]] = defaultdict(dict)
        self._forward: set[sdk.Site] = set()
        self._reviewed: sdk.WeakKeys[sdk.ProbeState, None] = sdk.WeakKeys()

    def model_called(self, model: object, name: str) -> None:
        self.model = self.model or (weakref.ref(model), name)

    def signal(self, source: str, owner: object) -> None:
        self.ends[source, id(owner)] = (lambda: None) if owner is None else weakref.ref(owner)

    def after_each_run(self, use: Callable[[Any], None], value: object) -> None:
        if isinstance(value, Tensor):
            with compat.unobserved():
                value = value.detach().clone()  # the graph writes this copy anew in each replay
        self._values.append(partial(use, value))

    def add_tensor(self, site: sdk.Site, slot: int, call: int, tap: Tap) -> None:
        self._tensors.append((site, slot, call, tap))
        self._calls[site][call] = 0
        if self._recorder.slots[slot].phase == "forward":
            self._forward.add(site)

    def finish(self) -> None:
        """Numbers each site's calls from 0, and frees the gates if nothing was tapped."""
        for calls in self._calls.values():
            calls.update({call: number for number, call in enumerate(sorted(calls))})
        if self.taps is not None and not self.taps.count and not (self._tensors or self.before):
            self.taps = None

    def before_replay(self, record: Record) -> None:
        """Carries out this step's requests on the taps, which opens their gates."""
        for action in self.before:
            action()
        if self._tensors:
            self._steps.begin()
        first_calls: dict[sdk.Site, int] = {}
        for site, slot, call, tap in self._tensors:
            kind = self._recorder.slots[slot].tensor
            asked = site.tap_request
            if asked is None or (request := asked.tensors.get(kind)) is None:
                continue
            if site not in first_calls:
                series = site.name if site in self._forward else (site.name, "replayed backward")
                counts = self._recorder.readings.ref.calls
                first_calls[site] = sdk.increment(counts, series, len(self._calls[site]))
            record(request, site, slot, first_calls[site] + self._calls[site][call], tap)

    def after_replay(self) -> None:
        for action in self._values:
            action()

    def review(self, due: frozenset[sdk.ProbeState]) -> None:
        """Has `status` say what each new probe will not get from this graph."""
        for state in [state for state in due if state not in self._reviewed]:
            self._reviewed[state] = None
            own = [site for site in self.armed if state in site.probes]
            asked = state.probe.tensors if state.rule is None else state.rule.tensors
            kinds = asked & {"input", "output", "grad"}
            if own and (
                state.probe.actions & {"trace", "name"} or state.probe.selector.chooses_ops
            ):
                sdk.explain_skip([state], ONLY_STATISTICS + ", and only of modules and inspect")
            elif own and (derived := asked & {"unclipped_grad", "attention_logits", "unit_peaks"}):
                sdk.explain_skip([state], f"{min(derived)} is not measured inside a CUDA graph")
            elif missed := [site for site in own if not kinds <= self.armed[site]]:
                sdk.explain_skip([state], self.no_taps_reason or NO_TAP.format(missed[0].name))
