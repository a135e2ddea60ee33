"""What a framework implements. Every method is optional, and is called inside the guard."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from debug_agent.adapters.core.identity import Placement
from debug_agent.adapters.core.sites import Site

if TYPE_CHECKING:
    from debug_agent.adapters.core.runtime import Runtime


class Adapter:
    """Made once the program has imported the framework; see the entry points in pyproject.toml."""

    tensor_types: ClassVar[tuple[type, ...]] = ()

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime

    def adopt(self, model: object, name: str) -> bool:
        """Declares the sites of a model given to `attach`. False if it is not this framework's."""
        return False

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        """Records a value that holds our `tensor_types`, and returns an equal one."""
        return value

    def scope(self, site: Site) -> AbstractContextManager[object] | None:
        """What to enter for the duration of `adapters.scope`."""
        return None

    def name(self, site: Site) -> AbstractContextManager[object] | None:
        """What to enter while a site of a framework that this one builds on is being named."""
        return None

    def fetch(self, tensor: Any, deliver: Callable[[NDArray[Any]], None]) -> None:
        """Passes on a copy of a small tensor, now or later, without waiting for a device."""

    def rebind(self) -> None:
        """`Site.standing` or the plan has changed: add and remove hooks."""

    def begin_step(self) -> None:
        """The step's first work is about to run, and its gates are set."""

    def end_step(self) -> None:
        """The step is over; the clock has not moved yet."""

    def flush(self) -> None:
        """Hands whatever is still on its way to the recorder, or to `runtime.reader`."""

    def finish(self) -> None:
        """Before the last flush: counts as dropped whatever can no longer arrive."""

    def remarks(self) -> list[str]:
        """What `status` should add, such as a fallback in use. Called on the link's thread."""
        return []

    def placement(self) -> Placement | None:
        """None until the framework's distributed runtime is up."""
        return None

    def is_helper_process(self) -> bool:
        """Whether this process only serves a rank, as a data-loading worker does."""
        return False

    def close(self) -> None:
        """Removes every hook. Also called in a forked child, where it must not take a lock."""
