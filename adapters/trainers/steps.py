"""Lets a training library number the steps, unless the user does."""

import gc
import weakref
from collections.abc import Callable
from typing import ClassVar, Protocol, TypeVar

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.runtime import Runtime
from debug_agent.adapters.core.session import session

T = TypeVar("T")


class Counting(Protocol):
    @property
    def global_step(self) -> int: ...


class Steps:
    """One for each runtime, however many libraries the program uses."""

    def __init__(self, runtime: Runtime) -> None:
        self.leader: TrainerAdapter | None = None
        self.yielded = False
        """Whether the program has called `adapters.step`, after which we stay silent."""
        self._runtime = runtime
        self._left_at: int | None = None
        self._model: Callable[[], object] = lambda: None

    def prepare(self, model: object) -> None:
        """Model calls stop counting, so that evaluation takes no step. Optimizers still do: a
        script may train in a loop of its own, and use the library only to evaluate.

        The library's model gets the plain site names, whichever module happens to run first.
        """
        self._runtime.clock.expect("optimizer")
        if self._runtime.discovers and model is not None and model is not self._model():
            self._model = weakref.ref(model)
            self._runtime.frameworks.adopt(model, "")

    def start(self, leader: "TrainerAdapter", number: int) -> None:
        """Says that the library is training, at step `number`, which may be the current one."""
        runtime, clock = self._runtime, self._runtime.clock
        runtime.wake()  # the plan says whose numbers count
        if runtime.plan.step_source != "auto":
            self._left_at = None
            return
        if self.leader is None:
            self.yielded = clock.source == "user"
        elif self._left_at not in (None, clock.moment.step):
            self.yielded = True
        self.leader, self._left_at = leader, number
        clock.expect("user")
        if not self.yielded and number != clock.moment.step:
            runtime.signal("user", number=number)


class TrainerAdapter(Adapter):
    counter: ClassVar[str]
    """The library's own name for the number that ours equals."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        others = (a for a in runtime.frameworks.adapters.values() if isinstance(a, TrainerAdapter))
        self.steps: Steps = next((other.steps for other in others), None) or Steps(runtime)

    def remarks(self) -> list[str]:
        leads = self.steps.leader is self and not self.steps.yielded
        follows = leads and self.runtime.plan.step_source == "auto"
        return [f"steps follow {self.counter}"] if follows else []

    @classmethod
    def current(cls) -> "TrainerAdapter | None":
        """Callbacks hold no runtime: they get pickled, and they outlive `detach`."""
        runtime = session.runtime
        adapters = () if runtime is None else runtime.frameworks.adapters.values()
        return next((adapter for adapter in adapters if isinstance(adapter, cls)), None)

    @classmethod
    def prepare(cls, model: object) -> None:
        if (adapter := cls.current()) is not None:
            with adapter.runtime.guard:
                adapter.steps.prepare(model)

    @classmethod
    def start(cls, trainer: Counting) -> None:
        if (adapter := cls.current()) is not None:
            with adapter.runtime.guard:
                adapter.steps.start(adapter, trainer.global_step)


def instances(cls: type[T]) -> list[T]:
    """Finds the trainers that were made before `attach`; neither library keeps a list of them."""
    objects = gc.get_objects()
    classes = {found for found in set(map(type, objects)) if issubclass(found, cls)}
    return [found for found in objects if type(found) in classes] if classes else []
