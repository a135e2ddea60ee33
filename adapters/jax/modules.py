"""Makes sites of Flax linen, Flax NNX and Equinox modules while a function is traced."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import jax

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.trees import children
from debug_agent.adapters.jax import compat
from debug_agent.adapters.jax.places import Segment
from debug_agent.adapters.jax.taps import Visit
from debug_agent.adapters.jax.values import tap_inputs, tap_outputs

_TRANSFORMS = ("equinox._", "equinox.internal", "flax.nnx.transforms")
"""Their modules wrap functions, and add nothing to names."""


@dataclass
class _Frame:
    module: Any

    @cached_property
    def members(self) -> list[tuple[str, Any]]:
        """The modules that this one holds, nearest first, with their paths."""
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


class Modules:
    def __init__(self, guard: Guard, new_visit: Callable[[], Visit]) -> None:
        self.roots: dict[type, str] = {}
        """What the names in each outermost model start with."""
        self._guard = guard
        self._new_visit = new_visit
        self._thread = _Thread()
        self._originals: dict[type, dict[str, Any]] = {}

    def adopt(self, model: object, name: str) -> bool:
        if not isinstance(model, _classes("flax.linen", "flax.nnx", "equinox")):
            return False
        # JAX copies a model on its way into `jit`, so its class is all that we can know it by.
        if self.roots.setdefault(type(model), name) != name:
            self._guard.report(
                f"the JAX models {self.roots[type(model)]!r} and {name!r} have one class, so they "
                "share sites; hold both in one module, or give one a subclass"
            )
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Modules that this thread calls meanwhile leave taps."""
        if self._thread.frames is not None:
            yield
            return
        with ExitStack() as stack:
            with self._guard:
                for base in _classes("flax.nnx", "equinox"):
                    self._wrap_subclasses(base)
                if _classes("flax.linen"):
                    stack.enter_context(sys.modules["flax.linen"].intercept_methods(self._linen))
            self._thread.frames = []
            stack.callback(setattr, self._thread, "frames", None)
            yield

    def close(self) -> None:
        for cls, methods in self._originals.items():
            for name, method in methods.items():
                type.__setattr__(cls, name, method)
        self._originals.clear()

    def _wrap_subclasses(self, base: type) -> None:
        subclasses: list[type] = type.__subclasses__(base)
        for cls in subclasses:
            self._wrap_subclasses(cls)
            if cls in self._originals or cls.__module__.startswith(_TRANSFORMS):
                continue
            # A model may be entered by `encode` or `loss`; the libraries' layers only compute here.
            ours = not cls.__module__.startswith(("flax.", "equinox."))
            self._originals[cls] = {
                name: method
                for name, method in vars(cls).items()
                if inspect.isfunction(method)
                and (name in ("__call__", "attend") or (ours and not name.startswith("_")))
            }
            for name, method in self._originals[cls].items():
                type.__setattr__(cls, name, self._wrap(method))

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
        """The path from an open module, and how far up that one is."""
        for above, frame in enumerate(reversed(frames)):
            for path, member in frame.members:
                if member is module:
                    return path, above
        # A transform has copied it. If several members could be the original, take their holder.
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
        module, frames, entry = context.module, self._thread.frames or [], None
        with self._guard:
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
        # A copy of the module that is already open is the same call, seen inside a transform.
        visit = None if segment.above == 0 and not segment.path else self._new_visit()
        frames.append(_Frame(module))
        try:
            with entry:
                if visit is not None:
                    with self._guard:
                        tap_inputs(visit, args, kwargs, stateful_types())
                result = call(*args, **kwargs)
                if visit is not None:
                    with self._guard:
                        result = tap_outputs(visit, result, stateful_types())
                return result
        finally:
            frames.pop()


def stateful_types() -> tuple[type, ...]:
    """Their arrays are no activations, and a copy of one would lose later updates."""
    nnx = _classes("flax.nnx", name="Pytree") + _classes("flax.nnx", name="Variable")
    return nnx + _classes("equinox")


def _classes(*packages: str, name: str = "Module") -> tuple[type, ...]:
    """From those of `packages` that the program has imported."""
    found = (getattr(sys.modules.get(package), name, None) for package in packages)
    return tuple(cls for cls in found if cls is not None)


def _type(module: object) -> str:
    return type(module).__name__
