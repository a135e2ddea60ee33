"""Chooses between the native handler and the portable path."""

from functools import cached_property
from importlib import import_module
from typing import Any

import jax

from debug_agent.adapters.jax.lower import emit, gate_vectors
from debug_agent.adapters.jax.lower.program import Program
from debug_agent.adapters.jax.lower.receiver import HostReceiver, Rows
from debug_agent.adapters.sdk import Guard, switches

HANDLER = "debug_agent.adapters.jax.native._handler"
MAX_ROWS = 1 << 15


class Backend:
    def __init__(self, guard: Guard) -> None:
        self.portable_because = ""
        self._receiver = HostReceiver(guard)

    def is_portable(self, on_cpu: bool) -> bool:
        if not on_cpu:
            self.portable_because = "there is no native handler for this device"
        elif switches.is_on(switches.PORTABLE):
            self.portable_because = f"{switches.PORTABLE} is set"
        elif self._handler is not None:
            return False
        return True

    def target(self, program: Program) -> tuple[emit.Target, Any]:
        """How to lower a program's taps, and where its readings will arrive."""
        emit.register_partitioner()
        taps = len(program.points)
        if not program.portable:
            return emit.Target(taps, None, self._receiver), self._handler
        rank = max((len(emit.stored_as(point.aval)[0]) for point in program.points), default=0)
        counts = any(point.abilities & gate_vectors.HISTOGRAM for point in program.points)
        rows = Rows(gate_vectors.GATES + taps, min(program.readings, MAX_ROWS), rank, counts)
        return emit.Target(taps, rows, self._receiver), self._receiver

    @cached_property
    def _handler(self) -> Any:
        """Registered after XLA's backend starts: earlier, a version mismatch would abort it."""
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
