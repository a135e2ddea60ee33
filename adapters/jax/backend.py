"""Chooses between the native handler and the portable path."""

from functools import cached_property
from importlib import import_module
from typing import Any

import jax

from debug_agent.adapters.core import switches
from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.jax import emit, tickets
from debug_agent.adapters.jax.mailbox import Mailbox, Rows
from debug_agent.adapters.jax.program import Program

HANDLER = "debug_agent.adapters.jax.native._handler"
MAX_ROWS = 1 << 15


class Backend:
    def __init__(self, guard: Guard) -> None:
        self.portable_because = ""
        self._mailbox = Mailbox(guard)

    def target(self, program: Program, on_cpu: bool) -> tuple[emit.Target, Any]:
        """How to lower a program's taps, and where its readings will arrive."""
        emit.register_partitioner()
        taps = len(program.points)
        if not on_cpu:
            self.portable_because = "there is no native handler for this device"
        elif switches.is_on(switches.PORTABLE):
            self.portable_because = f"{switches.PORTABLE} is set"
        elif self._handler is not None:
            return emit.Target(taps, None, self._mailbox), self._handler
        rank = max((len(emit.stored_as(point.aval)[0]) for point in program.points), default=0)
        rows = Rows(tickets.GATES + taps, min(program.readings, MAX_ROWS), rank)
        return emit.Target(taps, rows, self._mailbox), self._mailbox

    @cached_property
    def _handler(self) -> Any:
        """Registered once the backend is up: before, a misfit would fail the backend's start."""
        try:
            handler = import_module(HANDLER)
            jax.local_devices(backend="cpu")
            jax.ffi.register_ffi_target(emit.RECORD, handler.RECORD, platform="cpu")
            jax.ffi.register_ffi_target(emit.FINISH, handler.FINISH, platform="cpu")
        except ImportError as error:
            self.portable_because = f"this build has no native handler ({error})"
        except (RuntimeError, ValueError, TypeError) as error:
            self.portable_because = f"the native handler does not fit this jaxlib ({error})"
        else:
            return handler
        return None
