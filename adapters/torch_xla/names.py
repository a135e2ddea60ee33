"""The action `name`: a site's name and the user's line, on the HLO ops traced inside it."""

import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from debug_agent.adapters.core.frames import line_of
from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.torch import compat as torch_compat
from debug_agent.adapters.torch_xla import compat, reductions
from debug_agent.adapters.torch_xla.causes import LIBRARY


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.scope: object = None


class Names:
    """torch_xla's metadata flag costs a stack walk per op, so it is on only where it is needed."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._thread = _Thread()
        self._traced: set[str] = set()
        self._users_flag = self._resting_flag = compat.keeps_metadata()

    @contextmanager
    def inside(self, site: Site) -> Iterator[None]:
        sites = self._thread.sites
        sites.append(site)
        try:
            if len(sites) > 1:
                yield
            else:
                with _Mode(self._call):
                    yield
        finally:
            sites.pop()

    def keep_all_sources(self, wanted: bool) -> None:
        """Has every op note its source line, named or not."""
        resting = wanted or self._users_flag
        if resting != self._resting_flag:
            self._resting_flag = resting
            self.rest()

    def rest(self) -> None:
        compat.keep_metadata(self._resting_flag)

    def leave_scope(self) -> None:
        """A sync raises inside a scope, and a few ops, such as `send`, sync."""
        self._thread.scope = None

    def prepare_lowering(self, device: str) -> list[Tensor]:
        """What to add to a graph that is about to run. Follow with `rest`.

        Names are no part of a graph's hash, so an executable compiled with other names, or with
        none, would be reused.
        """
        if not self._traced:
            return []
        digest = zlib.crc32("\n".join(sorted(self._traced)).encode(errors="replace"))
        with torch_compat.unobserved():
            mark = reductions.mark(device, digest >> 1)
        compat.keep_metadata(True)
        return [mark]

    def synced(self) -> None:
        self._traced = set()

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        thread, called = self._thread, getattr(function, "__name__", "op")
        if not thread.sites or called in ("__get__", "backward", "grad"):
            return function(*args, **kwargs)
        name, first_node = _printable(thread.sites[-1].name), torch_compat.sequence_number()
        with self._guard:
            compat.keep_metadata(True)
            thread.scope = compat.open_scope(f"{name}/{called}")
        try:
            result = function(*args, **kwargs)
        finally:
            thread.scope = None
            self.rest()
        with self._guard, torch._C.DisableTorchFunction():
            written = _lazy(args[:1] if called == "__setitem__" else result)
            if written:
                self._traced.add(name)
                depth, line = _user_frame()
                for tensor in written:
                    compat.label(tensor, "", depth)
                self._name_backward(written, first_node, f"{name}/backward of {line}/")
        return result

    def _name_backward(self, results: list[Tensor], first_node: int, prefix: str) -> None:
        """Hooks the autograd nodes that one call has made."""
        waiting: list[Any] = [tensor.grad_fn for tensor in results]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen or not node.next_functions:
                continue
            if compat.node_number(node) >= first_node:
                seen.add(node)
                # A scope would hide the label, and with the flag on some ops open their own.
                node.register_prehook(lambda _: compat.keep_metadata(False))
                node.register_hook(partial(self._label_gradients, _printable(prefix)))
                waiting += [following for following, _ in node.next_functions]

    def _label_gradients(self, prefix: str, made: Any, given: Any) -> None:
        with self._guard, torch_compat.unobserved():
            earlier = _lazy(given)
            for gradient in earlier:
                # A label spreads to unlabelled ancestors, and would replace the gradient's own.
                compat.label(-gradient, "")
            passed_on = set(map(compat.node_of, earlier))
            for gradient in _lazy(made):
                if compat.node_of(gradient) not in passed_on:
                    compat.label(gradient, prefix)
            self.rest()


class _Mode(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._call = torch.compiler.disable(call)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})


def _lazy(value: object) -> list[Tensor]:
    return [
        tensor
        for _, tensor in leaves(value, Tensor)
        if compat.is_lazy(tensor)
        and not torch_compat.is_wrapper_subclass(tensor)
        and not torch_compat.is_transformed(tensor)
    ]


def _user_frame() -> tuple[int, str]:
    """The innermost frame outside the libraries: its number from the outermost, and its line."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and LIBRARY.holds(frame.f_code.co_filename):
        frame = frame.f_back
    line, depth = "" if frame is None else line_of(frame).rpartition("/")[2], 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    return depth, line


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
