"""The parts of the adapter that each library's file in this package works with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from debug_agent.adapters import sdk
from debug_agent.adapters.torch.measurer import Measurer
from debug_agent.adapters.torch.modules.models import Models
from debug_agent.adapters.torch.training.late import instances
from debug_agent.adapters.torch.training.optimizers import Optimizers
from debug_agent.adapters.torch.training.ties import Ties
from debug_agent.adapters.torch.training.unclipped import Unclipped

NOT_MERGED = (
    "the model is also split in another way, so the shards of its parameters are stored as each "
    "rank's own tensors, and are not merged"
)


@dataclass
class Stack:
    runtime: sdk.Runtime
    models: Models
    ties: Ties
    optimizers: Optimizers
    unclipped: Unclipped
    measurer: Measurer
    remarks: dict[str, None] = field(default_factory=dict)

    def remark(self, text: str) -> None:
        """Has `status` say what we cannot see."""
        self.remarks[text] = None

    def for_each(self, cls: type, use: Callable[[Any], None]) -> None:
        """Calls `use` with the instances that exist, and with each new one once it is made."""

        def initialize(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            with self.optimizers.ignored():  # it may step on zeros, to allocate the state
                original(*args, **kwargs)
            with self.runtime.guard:
                use(args[0])

        self.runtime.frameworks.patches.wrap(cls, "__init__", initialize)
        for found in instances(cls):
            with self.runtime.guard:
                use(found)
