"""Hugging Face's Trainer. This loads with `transformers.trainer`, not with `transformers`."""

from functools import partial
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerState

from debug_agent.adapters.sdk import Runtime
from debug_agent.adapters.trainers import compat
from debug_agent.adapters.trainers.steps import TrainerAdapter, instances


class HuggingFaceAdapter(TrainerAdapter):
    framework = "transformers.trainer"
    counter = "Trainer.state.global_step"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        defaults = compat.default_callbacks()
        defaults.append(DebugAgentCallback)
        runtime.frameworks.patches.on_undo(partial(_withdraw, defaults))
        self.join(instances(CallbackHandler), DebugAgentCallback)


def _withdraw(defaults: list[Any]) -> None:
    defaults[:] = [callback for callback in defaults if callback is not DebugAgentCallback]


class DebugAgentCallback(TrainerCallback):
    """Not an `ExportableState`, so checkpoints do not mention this callback.

    A step lasts until the next begins, and so holds the evaluation that follows its update.
    """

    def on_init_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.prepare(kwargs.get("model"))

    def on_prediction_step(
        self, args: Any, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        HuggingFaceAdapter.prepare(kwargs.get("model"))  # if the Trainer was made before `attach`

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.prepare(kwargs.get("model"))  # `model_init` makes a new one each time
        HuggingFaceAdapter.start(state)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.start(state)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.note("grad_norm", (kwargs.get("logs") or {}).get("grad_norm"))

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.start(state)
