"""The one way in which we change a framework's functions, and change them back."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import WrapperDescriptorType
from typing import Any

from debug_agent.adapters.core.base.blocks import contextmanager
from debug_agent.adapters.core.base.guard import log


class Patches:
    def __init__(self, report: Callable[[str], None] = log.warning) -> None:
        self._report = report
        self._undoing: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Makes each call of `owner.name` go to `around(original, *args, **kwargs)`.

        If a new release passes arguments that `around` does not take, the original gets them.
        """
        active = [True]

        def make(original: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                if active:
                    try:
                        return around(original, *args, **kwargs)
                    except TypeError as error:
                        if error.__traceback__ and error.__traceback__.tb_next:
                            raise  # it came from inside `around`, so the arguments did fit
                        self._report(f"this version's {name} is incompatible: {error}")
                return original(*args, **kwargs)

            return wrapper

        self.replace(owner, name, make)
        self.on_undo(active.clear)

    def replace(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        """Sets `owner.name` to `make(original)`, which must stay harmless after `undo`."""
        if not hasattr(owner, name):
            raise ImportError(f"{getattr(owner, '__name__', owner)} has no {name}")
        original = _stored(owner, name)
        replacement = make(original)
        put = partial(_native(owner, "__setattr__"), owner, name)
        inherited = isinstance(owner, type) and name not in vars(owner)
        restore = (
            partial(_native(owner, "__delattr__"), owner, name)
            if inherited
            else partial(put, original)
        )
        put(replacement)
        # If someone has wrapped our replacement in turn, putting the original back would undo that.
        self.on_undo(lambda: _stored(owner, name) is replacement and restore())

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoing.append(action)

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undoes the patches of the block if it fails half-way."""
        before = len(self._undoing)
        try:
            yield
        except BaseException:
            self.undo(keep=before)
            raise

    def undo(self, keep: int = 0) -> None:
        while len(self._undoing) > keep:
            self._undoing.pop()()


def _stored(owner: object, name: str) -> Any:
    """The raw attribute, since a metaclass may return a new wrapper at each look-up."""
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name)


def _native(owner: object, method: str) -> Any:
    """The owner's `__setattr__` or `__delattr__`. For a class, a metaclass's Python override is
    skipped, since Equinox's would wrap the method again."""
    found = (vars(cls)[method] for cls in type(owner).__mro__ if method in vars(cls))
    usable = (
        m for m in found if isinstance(m, WrapperDescriptorType) or not isinstance(owner, type)
    )
    return next(usable)
