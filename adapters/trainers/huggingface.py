"""Hugging Face's Trainer. This loads with `transformers.trainer`, not with `transformers`."""

from contextlib import suppress
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerState

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.trainers import compat
from debug_agent.adapters.trainers.steps import TrainerAdapter, instances


class HuggingFaceAdapter(TrainerAdapter):
    counter = "Trainer.state.global_step"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._defaults = compat.default_callbacks()
        self._defaults.append(DebugAgentCallback)
        for handler in instances(CallbackHandler):
            if not any(isinstance(known, DebugAgentCallback) for known in handler.callbacks):
                handler.add_callback(DebugAgentCallback)

    def close(self) -> None:
        with suppress(ValueError):
            self._defaults.remove(DebugAgentCallback)


class DebugAgentCallback(TrainerCallback):
    """It is no `ExportableState`, so checkpoints do not mention it.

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

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        HuggingFaceAdapter.start(state)
