"""Lightning, imported as `lightning.pytorch`. Each of its two packages has its own classes."""

from lightning.pytorch import Callback, Trainer

from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.trainers.lightning_hooks import Hooks
from debug_agent.adapters.trainers.steps import TrainerAdapter, instances


class LightningAdapter(TrainerAdapter):
    counter = "Trainer.global_step"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.callback = DebugAgentCallback
        for trainer in instances(Trainer):
            if hasattr(trainer, "callbacks"):  # not one whose constructor has raised
                DebugAgentCallback.join(trainer)


class DebugAgentCallback(Hooks, Callback):
    adapter = LightningAdapter
