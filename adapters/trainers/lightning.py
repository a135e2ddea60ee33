"""Lightning, imported as `lightning.pytorch`. Each of its two packages has its own classes."""

from lightning.pytorch import Callback, Trainer

from debug_agent.adapters.sdk import Runtime
from debug_agent.adapters.trainers.lightning_hooks import LightningHooks
from debug_agent.adapters.trainers.steps import TrainerAdapter, instances


class LightningAdapter(TrainerAdapter):
    framework = "lightning.pytorch"
    counter = "Trainer.global_step"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.callback = DebugAgentCallback
        self.join(instances(Trainer), DebugAgentCallback)


class DebugAgentCallback(LightningHooks, Callback):
    adapter = LightningAdapter
