"""Decides when to replay, and what. It must happen before the update, which spoils the weights."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.diagnose.model_calls import TOO_LATE, Call, ModelCalls
from debug_agent.adapters.torch.diagnose.peeks import Peeks
from debug_agent.adapters.torch.diagnose.replay.loss import LossCode, Watched
from debug_agent.adapters.torch.diagnose.replay.modules import replay_call
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.training.operands import Operands
from debug_agent.diagnosis.nonfinite.origin import is_inside
from debug_agent.diagnosis.nonfinite.replay import Replay

NO_CALL = "the model was called inside a compiled function, or by another method than __call__"


class Replays:
    def __init__(
        self,
        runtime: sdk.Runtime,
        models: Models,
        calls: ModelCalls,
        peeks: Peeks,
        operands: Operands,
    ) -> None:
        self.loss = LossCode(runtime.guard, peeks, operands)
        self.update_frames: list[str] = []
        """Where the program calls its optimizer."""
        self._recorder, self._steps, self._sites = runtime.recorder, runtime.steps, runtime.sites
        self._models = models
        self._calls = calls

    def before_backward(self, loss: Tensor) -> None:
        if self._calls.replay_bytes:
            readings = self._recorder.readings
            if not isinstance(readings.for_replay, Watched) or not readings.for_replay.culprit():
                readings.for_replay = Watched()
            self.loss.before_backward(loss, readings.for_replay)

    def before_update(self, suspect: sdk.Suspect | None) -> None:
        """Replays if a rule is about to fire, or if the loss alone is not finite."""
        readings = self._recorder.readings
        if readings.is_replayed or not (hold_bytes := self._calls.replay_bytes):
            return
        if suspect is not None:
            if suspect.seen.tensor in ("weight", "buffer") and suspect.seen.phase == "backward":
                return  # the update is over
            found = self._in_loss(suspect) or self._in_model(suspect, hold_bytes)
            self._recorder.replayed(readings, found)
        elif isinstance(readings.for_replay, Watched) and readings.for_replay.forward:
            self._recorder.replayed(readings, readings.for_replay.forward)

    def after_update(self, suspect: sdk.Suspect) -> Replay:
        """For a firing that `before_update` could not foresee. It may run on any thread."""
        if suspect.seen.tensor == "weight" and suspect.inputs_finite is not False:
            return Replay(
                "not run", "an update is not replayed", part="update", frames=self.update_frames
            )
        return self._in_loss(suspect) or Replay("not run", TOO_LATE)

    def _in_loss(self, suspect: sdk.Suspect) -> Replay | None:
        member, watched = self._models.member_at(suspect.site), suspect.readings.for_replay
        if not isinstance(watched, Watched) or (found := watched.culprit()) is None:
            return None
        is_model = member is not None and member.model.counts_steps
        if suspect.seen.phase == "forward":
            is_own = member is not None or (found.phase == "forward" and not found.was_given)
            return found if is_own and not is_model else None
        return None if is_model and suspect.inputs_finite else found

    def _in_model(self, suspect: sdk.Suspect, hold_bytes: int) -> Replay:
        if suspect.seen.tensor in ("input", "grad") and suspect.inputs_finite is False:
            return Replay("not run", "the model was given the bad value, and did not make it")
        found = Replay("not run", unknown := self._calls.refusal or NO_CALL)
        phase = "forward" if suspect.seen.phase == "forward" else "backward"
        with self.muted():
            for call in [call for call in self._calls.recent if self._holds(call, suspect.site)]:
                result = replay_call(call, phase, hold_bytes, self._models.site_of)
                if result.outcome == "repeats":
                    return result
                # The outcome is only "gone" if every call could be replayed.
                found = result if found.reason in ("", unknown) else found
        return found

    def _holds(self, call: Call, site: sdk.Site) -> bool:
        own, module = self._models.site_of(compat.unwrap(call.module)), self._models.module_at(site)
        if module is not None:
            return any(inner is module for inner in call.module.modules())
        return own is not None and is_inside(site.name, own.name)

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


class _Silence:
    def model_called(self, model: object, name: str) -> None: ...

    def signal(self, source: str, owner: object) -> None: ...

    def after_each_run(self, use: Callable[[Any], None], value: object) -> None: ...
