"""Looks inside a bad step, down to the op and its line, without disturbing the program.

It reads what autograd has saved, which runs none of the program's code. On the CPU it also runs the
model again in a forked child. On an accelerator it runs the model again in this process, but only
just before an update that would destroy the weights anyway.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.calls import Call, Calls
from debug_agent.adapters.torch.diagnose.replay import forks
from debug_agent.adapters.torch.diagnose.replay.graph import LossCode
from debug_agent.adapters.torch.diagnose.replay.modules import Outcome, replay_call
from debug_agent.adapters.torch.diagnose.replay.values import Seen, has_nan, is_bad, seen_in
from debug_agent.adapters.torch.measurer import Measurer, Piece
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.modules.ops import user_frames
from debug_agent.adapters.torch.training.events import Subscriber
from debug_agent.diagnosis.nonfinite.replay import Replay

NO_CALL = (
    "the model was called inside a compiled function, or by another method than __call__; "
    "without `budget`, the rule reads every module and names the layer"
)
TOO_LATE = "on an accelerator, the fault was known only after the update"
NOT_DESTROYED = (
    "on an accelerator the model runs again only before an update that would destroy its weights, "
    "and none came; the next steps are audited"
)
GIVEN = "the model was given the bad value, and did not make it"

ReadGraph = Callable[[], Replay | None]


@dataclass
class _Case:
    """What is known of one bad step."""

    states: sdk.Probes = ()
    """The rules whose sentinel has found a bad loss or output."""
    calls: list[Call] = field(default_factory=list)
    in_graph: Replay | None = None
    """What the autograd graph has shown."""
    read_graph: ReadGraph | None = None
    """Reads what was kept of the graph, if the loss came after the backward pass."""
    is_closed: bool = False


class PostMortem(Subscriber):
    def __init__(
        self,
        runtime: sdk.Runtime,
        models: Models,
        measurer: Measurer,
        calls: Calls,
        loss_code: LossCode,
    ) -> None:
        self._recorder, self._steps, self._sites = runtime.recorder, runtime.steps, runtime.sites
        self._rules, self._tensors = runtime.rules, runtime.tensors
        self._models = models
        self._measurer = measurer
        self._calls = calls
        self._loss_code = loss_code
        self._update_frames: list[str] = []
        """Where the program calls its optimizer."""

    @property
    def has_begun(self) -> bool:
        """Whether the current step is known to be bad."""
        return self._recorder.readings.for_replay is not None

    def before_update(self, optimizer: Optimizer) -> None:
        if self._calls.replay_bytes and not self._update_frames:
            self._update_frames = user_frames()

    def forward_is_bad(
        self,
        readings: sdk.StepReadings,
        states: sdk.Probes,
        calls: list[Call],
        read_graph: ReadGraph | None = None,
    ) -> None:
        if not (case := _case_of(readings)).states:
            case.states, case.in_graph = states, None
            if not (case.is_closed or readings.ended):
                case.calls, case.read_graph = calls, read_graph

    def gradient_is_bad(self, readings: sdk.StepReadings, calls: list[Call]) -> bool:
        """Returns whether that is news, which it is not after a bad forward pass."""
        if not (case := _case_of(readings)).states and not (case.calls or case.is_closed):
            case.calls = [] if readings.ended else calls
        return not case.states

    def loss_code_failed(self, readings: sdk.StepReadings, found: Replay) -> None:
        case = _case_of(readings)
        case.in_graph = case.in_graph or (None if case.states else found)

    def read_graph(self, loss: Tensor) -> None:
        case = _case_of(self._recorder.readings)
        if self._calls.replay_bytes and not (case.is_closed or case.in_graph):
            case.in_graph, case.read_graph = self._loss_code.first_fault(loss), None

    def examine(self, calls: Sequence[Call], only_nan: bool = False) -> None:
        """Explains the step now if that is possible. Otherwise it keeps `calls` for `conclude`."""
        case = _case_of(self._recorder.readings)
        if case.is_closed or not (case.states or self._suspect(only_nan)):
            return
        case.calls = case.calls or list(calls)
        if _is_sure(case.in_graph) or all(map(self._is_on_host, case.calls)):
            self.conclude()

    def conclude(self, optimizer: Optimizer | None = None) -> None:
        """Explains the current step if it is bad. `optimizer` is about to update the weights."""
        readings = self._recorder.readings
        if not (readings.alarmed or readings.for_replay) or (case := _case_of(readings)).is_closed:
            return
        calls, read_graph, case.calls, case.read_graph = case.calls, case.read_graph, [], None
        suspect = self._suspect()
        if not (case.states or suspect) or self._steps.script or compat.in_backward():
            return
        case.is_closed, case.in_graph = True, read_graph() if read_graph else case.in_graph
        states = case.states or ((suspect.state,) if suspect else ())
        phase = "forward" if case.states or (suspect and suspect.seen.phase == "forward") else ""
        if phase and not suspect:
            self._record_bad_inputs(states, calls)
        if self._calls.replay_bytes:
            found, seen = self._find(case, calls, phase or "backward", optimizer)
            if seen and not suspect and (site := self._sites.named(seen.site)):
                self._add(states, site, "output", "forward", seen)
            self._recorder.replayed(readings, found)
        if phase:
            self._record_bad_state(states)
        if readings.alarmed:
            self._steps.audit_now(is_urgent=True)

    def after_step(self, suspect: sdk.Suspect) -> Replay:
        """For a firing that was not known before the update. It may run on any thread."""
        if suspect.seen.tensor == "weight" and suspect.inputs_finite is not False:
            reason, frames = "an update is not replayed", self._update_frames
            return Replay("not run", reason, part="update", frames=frames)
        return _case_of(suspect.readings).in_graph or Replay("not run", TOO_LATE)

    def record(
        self,
        states: sdk.Probes,
        site: sdk.Site,
        kind: str,
        path: str,
        phase: str,
        tensor: Tensor,
        readings: sdk.StepReadings,
    ) -> None:
        """Makes a tensor a reading of those rules that cover its site and kind."""
        if request := _request(states, site, kind):
            slot, stamp = site.slots[kind, path, phase], self._recorder.stamp(readings)
            place = request, site, slot, 0, Piece(tensor)
            summary = seen_in(tensor).summary
            self._tensors.record(self._measurer, *place, stamp=stamp, summary=summary)

    def _add(self, states: sdk.Probes, site: sdk.Site, kind: str, phase: str, seen: Seen) -> None:
        """Like `record`, for a tensor that only the replay has had."""
        if request := _request(states, site, kind):
            key = sdk.TensorKey(site.name, kind, seen.path, phase, seen.dtype, seen.shape)
            slot, stamp = site.slots[kind, seen.path, phase], self._recorder.stamp()
            self._tensors.add_summary(
                sdk.Observation(stamp, request, site, slot, key, 0), seen.summary
            )

    def _suspect(self, only_nan: bool = False) -> sdk.Suspect | None:
        """What a rule is about to fire on, unless that is the update, which is over."""
        suspect = self._rules.foresee()
        if suspect is None or (only_nan and not suspect.has_nan):
            return None
        is_new_state = suspect.seen.tensor in ("weight", "buffer")
        return None if is_new_state and suspect.seen.phase == "backward" else suspect

    def _find(
        self, case: _Case, calls: list[Call], phase: str, optimizer: Optimizer | None
    ) -> Outcome:
        in_graph, suspect = case.in_graph, self._suspect()
        if suspect and in_graph and not in_graph.op:
            in_graph = None  # it shows only where the NaN had got to, and a reading may be earlier
        member = suspect and self._models.member_at(suspect.site)
        is_earlier = False
        if suspect and member and member.model.counts_steps:
            if suspect.seen.tensor == "input" and suspect.inputs_finite is False:
                return Replay("not run", GIVEN), None
            is_earlier = suspect.seen.phase == "forward"
        if in_graph and _is_sure(in_graph) and in_graph.part == "loss" and not is_earlier:
            return in_graph, None
        if all(map(self._is_on_host, calls)):
            found = self._replay(calls, phase, forks.in_child)
        elif in_graph and _is_sure(in_graph):
            return in_graph, None
        elif optimizer is not None and _would_destroy_weights(optimizer):
            found = self._replay(calls, phase, None)
        else:
            found = Replay("not run", NOT_DESTROYED), None
        replay = found[0]
        blames_compiler = replay.was_compiled and not (in_graph and in_graph.part == "loss")
        if in_graph and replay.outcome != "repeats" and not blames_compiler:
            return in_graph._replace(reason="" if in_graph.op else replay.reason), None
        return found

    def _replay(
        self, calls: list[Call], phase: str, in_child: Callable[..., Any] | None
    ) -> Outcome:
        found: Outcome = Replay("not run", NO_CALL), None
        with self.muted():
            for number, call in enumerate(calls):
                limit, site_of = self._calls.replay_bytes, self._models.site_of
                run = partial(replay_call, call, phase, limit, site_of, in_child is not None)
                try:
                    result = in_child(run, self._sites.audits.step_seconds) if in_child else run()
                except forks.ChildFailed as error:
                    result = Replay("not run", str(error)), None
                if result[0].outcome == "repeats":
                    return result
                # The outcome is only "gone" if every call could be replayed.
                found = result if not number or found[0].outcome == "gone" else found
        return found

    def _is_on_host(self, call: Call) -> bool:
        module = call.module()
        weight = None if module is None else next(module.parameters(), None)
        some = [*(tensor for _, tensor in call.inputs), *([] if weight is None else [weight])]
        return self._measurer.reads_host and all(tensor.is_cpu for tensor in some)

    def _record_bad_inputs(self, states: sdk.Probes, calls: list[Call]) -> None:
        """An inf is left out, since it may be a mask. So is the output of another model."""
        for call in calls[:1]:
            for path, tensor in call.inputs:
                if call.site and has_nan(tensor):
                    readings = self._recorder.readings
                    self.record(states, call.site, "input", path, "forward", tensor, readings)

    def _record_bad_state(self, states: sdk.Probes) -> None:
        """Shows whether the failing site, or if that is unknown any site, had a bad weight."""
        suspect, readings = self._suspect(), self._recorder.readings
        if suspect is None:
            modules = [(m.hooks.site, module) for m, module in self._models.living_members()]
        else:
            modules = [(suspect.site, self._models.module_at(suspect.site))]
        for site, module in modules:
            for kind, path, tensor in _state_of(module, recurse=suspect is not None):
                if "mask" not in path.lower() and is_bad(tensor):
                    self.record(states, site, kind, path, "forward", tensor, readings)

    @sdk.contextmanager
    def muted(self) -> Iterator[None]:
        """The copy must not become a model, count steps, or have its notes and tensors stored."""
        restore, discovers = self._sites.stand_in(self._steps.plan, ()), self._sites.discovers
        try:
            self._steps.script, self._sites.discovers = _Silence(), False
            yield
        finally:
            self._steps.script, self._sites.discovers = None, discovers
            restore()


def _case_of(readings: sdk.StepReadings) -> _Case:
    if not isinstance(case := readings.for_replay, _Case):
        case = readings.for_replay = _Case()
    return case


def _is_sure(in_graph: Replay | None) -> bool:
    """A forward op that has kept no operand may only have passed a NaN on."""
    return bool(in_graph and in_graph.op and (in_graph.operands or in_graph.phase == "backward"))


def _request(states: sdk.Probes, site: sdk.Site, kind: str) -> sdk.TensorRequest | None:
    covering = [state for state in states if state in site.coverage.probes]
    is_asked = kind in ("weight", "buffer") or any(kind in s.probe.tensors for s in covering)
    return sdk.TensorRequest(tuple(covering), kind) if covering and is_asked else None


def _state_of(module: nn.Module | None, recurse: bool) -> Iterator[tuple[str, str, Tensor]]:
    if module is None:
        return
    for path, weight in module.named_parameters(recurse=recurse):
        if not (nn.parameter.is_lazy(weight) or compat.is_partitioned(weight)):
            yield "weight", compat.plain_path(path), weight
    if not module.training:  # a module that trains has just written to its own buffers
        yield from (("buffer", *named) for named in module.named_buffers(recurse=recurse))


def _would_destroy_weights(optimizer: Optimizer) -> bool:
    """A fused optimizer under GradScaler is told by `found_inf` to do nothing."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    gradients = (w.grad for w in weights if w.is_leaf and w.grad is not None)
    return getattr(optimizer, "found_inf", None) is None and any(map(is_bad, gradients))


class _Silence:
    def model_called(self, model: object, name: str) -> None: ...
    def signal(self, source: str, owner: object) -> None: ...
    def after_each_run(self, use: Callable[[Any], None], value: object) -> None: ...
