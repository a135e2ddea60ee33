"""Makes sites of Flax linen, Flax NNX and Equinox modules while a function is traced."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import jax

from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.trace.marks import mark_parameters
from debug_agent.adapters.jax.trace.name_stack import Segment
from debug_agent.adapters.jax.trace.taps import Visit
from debug_agent.adapters.jax.trace.values import tap_inputs, tap_outputs
from debug_agent.adapters.sdk import Guard, Patches, children, contextmanager

_TRANSFORMS = ("equinox._", "equinox.internal", "flax.nnx.transforms")
"""Modules from these packages only wrap functions, so they do not appear in site names."""


@dataclass
class _Frame:
    module: Any

    @cached_property
    def members(self) -> list[tuple[str, Any]]:
        """All submodules with their paths, breadth first."""
        bases, seen = _classes("flax.nnx", "equinox"), {id(self.module)}
        found, queue = [], [("", self.module)]
        for prefix, holder in queue:
            items = vars(holder).items() if isinstance(holder, bases) else children(holder)
            for key, child in items:
                if isinstance(child, (*bases, list, tuple, dict)) and id(child) not in seen:
                    seen.add(id(child))
                    queue.append((f"{prefix}{key}.", child))
                    found += [(f"{prefix}{key}", child)] if isinstance(child, bases) else []
        return found


class _Thread(threading.local):
    frames: list[_Frame] | None = None
    image: tuple[int, ...] = ()
    """The output shape of the latest of Equinox's convolutions, unless a Linear has followed."""


class Modules:
    def __init__(self, guard: Guard, new_visit: Callable[[], Visit]) -> None:
        self.roots: dict[type, str] = {}
        """The site name prefix of each outermost model, by the model's class."""
        self.names_only = False
        """While set, code under `jit` gets its sites' names but no tap, since even a tap that is
        removed later can change the order in which JAX sums gradients."""
        self._guard = guard
        self._new_visit = new_visit
        self._thread = _Thread()
        self._wrapped: set[type] = set()
        self._patches = Patches()

    def adopt(self, model: object, name: str) -> bool:
        if not isinstance(model, _classes("flax.linen", "flax.nnx", "equinox")):
            return False
        # JAX copies a model on its way into `jit`, so only its class identifies it.
        if self.roots.setdefault(type(model), name) != name:
            self._guard.report(
                f"the JAX models {self.roots[type(model)]!r} and {name!r} have one class, so they "
                "share sites; hold both in one module, or give one a subclass"
            )
        return True

    @contextmanager
    def tapping(self) -> Iterator[None]:
        """Inside this context, each module that the current thread calls gets taps."""
        if self._thread.frames is not None:
            yield
            return
        with ExitStack() as stack:
            with self._guard:
                for base in _classes("flax.nnx", "equinox"):
                    self._wrap_subclasses(base)
                if _classes("flax.linen"):
                    stack.enter_context(sys.modules["flax.linen"].intercept_methods(self._linen))
            self._thread.frames, self._thread.image = [], ()
            stack.callback(setattr, self._thread, "frames", None)
            yield

    def close(self) -> None:
        self._patches.undo()

    def _wrap_subclasses(self, base: type) -> None:
        subclasses: list[type] = type.__subclasses__(base)
        for cls in subclasses:
            self._wrap_subclasses(cls)
            if cls in self._wrapped or cls.__module__.startswith(_TRANSFORMS):
                continue
            # Wrap any public method of a user's class (`encode`, `loss`), but few of a library's.
            is_users = not cls.__module__.startswith(("flax.", "equinox."))
            self._wrapped.add(cls)
            for name, method in list(vars(cls).items()):
                wanted = name in ("__call__", "attend") or (is_users and not name.startswith("_"))
                if wanted and inspect.isfunction(method):
                    self._patches.replace(cls, name, self._wrap)

    def _wrap(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            frames, segment = self._thread.frames, None
            if frames is not None and not (frames and frames[-1].module is module):
                with self._guard:
                    segment = self._segment(module, method, *self._locate(module, frames))
            call = functools.partial(method, module)
            if segment is None:
                return call(*args, **kwargs)
            return self._run(module, segment, jax.named_scope(segment), call, args, kwargs)

        return wrapper

    @staticmethod
    def _locate(module: Any, frames: list[_Frame]) -> tuple[str, int | None]:
        """The module's path from a running module, and how many levels up that module is."""
        for above, frame in enumerate(reversed(frames)):
            for path, member in frame.members:
                if member is module:
                    return path, above
        # A transform copied the module: match by type. If ambiguous, use the common parent.
        for above, frame in enumerate(reversed(frames)):
            if alike := [p.split(".") for p, m in frame.members if type(m) is type(module)]:
                columns = zip(*(p for p in alike if len(p) == len(alike[0])), strict=True)
                shared = takewhile(lambda column: len(set(column)) == 1, columns)
                return ".".join(column[0] for column in shared) or _type(module), above
            if type(frame.module) is type(module):
                return "", above
        return "", None

    def _linen(
        self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> Any:
        frames, entry = self._thread.frames or [], None
        with self._guard:
            module = context.module
            # linen opens a scope for every method, unless it was told not to. Ours replaces it.
            top, label = compat.current_name_stack().stack[-1:], module.name or _type(module)
            scoped = bool(top) and top[0].name in (label, f"{label}.{context.method_name}")
            text = top[0].name if scoped else label
            segment = Segment(text)
            if module.scope is not None and context.method_name != "setup":
                path, above = self._locate_linen(module, frames)
                if path or above != 0:
                    method = getattr(type(module), context.method_name, None)
                    segment = self._segment(module, method, path, above, text)
            entry = compat.replace_top_scope(segment) if scoped else jax.named_scope(segment)
        if entry is None:
            return call(*args, **kwargs)
        if segment.kind == "module":
            return self._run(module, segment, entry, call, args, kwargs)
        with entry:
            return call(*args, **kwargs)

    @staticmethod
    def _locate_linen(module: Any, frames: list[_Frame]) -> tuple[str, int | None]:
        for above, frame in enumerate(reversed(frames)):
            outer = getattr(getattr(frame.module, "scope", None), "path", None)
            if outer is None or module.path[: len(outer)] != outer:
                continue
            if module.path == outer and _type(module) != _type(frame.module):
                break  # another model's `apply`
            return ".".join(module.path[len(outer) :]), above
        return ".".join(module.path), None

    def _segment(
        self, module: Any, method: Any, path: str, above: int | None, text: str = ""
    ) -> Segment:
        if above is None and not path and not self._thread.frames:
            taken = "" in self.roots.values()
            path = self.roots.setdefault(type(module), _type(module) if taken else "")
        code = getattr(inspect.unwrap(method), "__code__", None)
        source = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
        return Segment(text or path or _type(module), "module", path, above, _type(module), source)

    def _run(
        self,
        module: Any,
        segment: Segment,
        entry: AbstractContextManager[object],
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        frames = self._thread.frames
        assert frames is not None
        # A transform's copy of the running module is the same call, so it gets no second tap.
        visit = None if segment.above == 0 and not segment.path else self._new_visit()
        is_staging, is_tapped = False, False
        with self._guard:
            is_tapped = not ((is_staging := compat.is_staging()) and self.names_only)
        visit = visit if is_tapped else None
        frames.append(_Frame(module))
        try:
            with entry:
                with self._guard:
                    if is_staging and is_tapped:
                        bases = _classes("flax.nnx", "equinox")
                        mark_parameters(module, bases, outermost=segment.above is None)
                    if visit is not None:
                        tap_inputs(visit, args, kwargs, stateful_types())
                result = call(*args, **kwargs)
                if visit is not None:
                    with self._guard:
                        image = self._image_after(module, result)
                        result = tap_outputs(visit, result, stateful_types(), image)
                return result
        finally:
            frames.pop()

    def _image_after(self, module: Any, result: Any) -> tuple[int, ...]:
        """Unlike Flax, Equinox puts channels first."""
        for name in ("Conv", "ConvTranspose", "Linear"):
            if isinstance(module, _classes("equinox.nn", name=name)):
                self._thread.image = () if name == "Linear" else getattr(result, "shape", ())
        return self._thread.image


def stateful_types() -> tuple[type, ...]:
    """Types that taps skip: they hold state, not activations, and a copy would miss updates."""
    nnx = _classes("flax.nnx", name="Pytree") + _classes("flax.nnx", name="Variable")
    return nnx + _classes("equinox")


def _classes(*packages: str, name: str = "Module") -> tuple[type, ...]:
    """The class `name` of each of the `packages` that the program has imported."""
    found = (getattr(sys.modules.get(package), name, None) for package in packages)
    return tuple(cls for cls in found if cls is not None)


def _type(module: object) -> str:
    return type(module).__name__
