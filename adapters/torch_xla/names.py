"""The action `name`: a site's name and the user's line, on the HLO ops traced inside it."""

import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from debug_agent.adapters.sdk import Guard, Site, contextmanager, leaves, line_of
from debug_agent.adapters.torch import compat as torch_compat
from debug_agent.adapters.torch_xla import compat, reductions
from debug_agent.adapters.torch_xla.frames import LIBRARY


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
        self._users_flag = self._default_flag = False
        with guard:
            self._users_flag = self._default_flag = compat.keeps_metadata()

    @contextmanager
    def inside(self, site: Site) -> Iterator[None]:
        sites = self._thread.sites
        mode = None if sites else _Mode(self._call)
        try:
            sites += [site]  # not a call, after which a signal handler could raise
            if mode is not None:
                torch_compat.push_function_mode(mode)
            yield
        finally:
            del sites[-1]
            if mode is not None:
                torch_compat.pop_function_mode()

    def keep_all_sources(self, wanted: bool) -> None:
        """Makes every op record its source line, even outside named sites."""
        default = wanted or self._users_flag
        if default != self._default_flag:
            self._default_flag = default
            self.restore_flag()

    def restore_flag(self) -> None:
        self._set_flag(self._default_flag)

    def leave_scope(self) -> None:
        """Needed because torch_xla cannot sync inside a scope, and some ops (`send`) sync."""
        self._thread.scope = None

    def prepare_lowering(self, device: str) -> list[Tensor]:
        """Returns a salt to add to the graph about to run. Call `restore_flag` afterwards.

        Names are not part of a graph's hash, so without the salt an executable compiled with other
        names, or with none, would be reused.
        """
        if not self._traced:
            return []
        digest = zlib.crc32("\n".join(sorted(self._traced)).encode(errors="replace"))
        with torch_compat.unobserved():
            salt = reductions.salt(device, digest >> 1)
        compat.keep_metadata(True)
        return [salt]

    def synced(self) -> None:
        self._traced = set()

    def _set_flag(self, on: bool) -> None:
        with self._guard:
            compat.keep_metadata(on)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        thread, called = self._thread, getattr(function, "__name__", "op")
        if compat.faults or not thread.sites or called in ("__get__", "backward", "grad"):
            return function(*args, **kwargs)
        name, first_node = _printable(thread.sites[-1].name), sys.maxsize
        with self._guard:
            first_node = torch_compat.sequence_number()
            compat.keep_metadata(True)
            thread.scope = compat.open_scope(f"{name}/{called}")
        try:
            result = function(*args, **kwargs)
        finally:
            thread.scope = None
            self.restore_flag()
        with self._guard, compat.without_torch_function():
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
                node.register_prehook(lambda _: self._set_flag(False))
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
            self.restore_flag()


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
    frame = LIBRARY.user_frame()
    line, depth = "" if frame is None else line_of(frame).rpartition("/")[2], 0
    while frame is not None:
        frame, depth = frame.f_back, depth + 1
    return depth, line


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
