"""What Lightning's two packages share. Every Lightning Trainer loads this, attached or not."""

from typing import TYPE_CHECKING, Any, ClassVar

from debug_agent.adapters.core.session import session

if TYPE_CHECKING:
    from debug_agent.adapters.trainers.steps import TrainerAdapter


class Hooks:
    """It has no `state_dict`, so checkpoints do not mention it.

    A step lasts until the next begins, and so holds the validation that follows its update.
    """

    adapter: ClassVar[type["TrainerAdapter"]]

    @classmethod
    def join(cls, trainer: Any) -> None:
        if not any(isinstance(known, cls) for known in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, cls()]

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.adapter.prepare(pl_module)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self.adapter.start(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.adapter.start(trainer)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self.adapter.start(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.adapter.start(trainer)


def for_lightning() -> list[object]:
    return _callbacks("lightning.pytorch")


def for_pytorch_lightning() -> list[object]:
    return _callbacks("pytorch_lightning")


def _callbacks(package: str) -> list[object]:
    """Lightning calls these two through its `callbacks_factory` entry points."""
    adapter: Any = session.runtime and session.runtime.frameworks.adapters.get(package)
    return [] if adapter is None else [adapter.callback()]
