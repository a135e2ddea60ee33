"""Why a graph is launched, read from the call and from the library frames that led to it."""

import contextlib
import sys
from types import FrameType
from typing import NamedTuple

import torch
import torch_xla
import typing_extensions

from debug_agent.adapters.core.frames import Library
from debug_agent.adapters.torch.compat import in_backward
from debug_agent.adapters.torch_xla.launches import Call

READ_OP = "aten::_local_scalar_dense"


class _Library(Library):
    """Adds what stands between the user and torch_xla: decorators and generated fx code."""

    _WRAPPERS = (contextlib.__file__, typing_extensions.__file__, "<eval_with_key>")

    def holds(self, filename: str) -> bool:
        return super().holds(filename) or filename.startswith(self._WRAPPERS)


class _Installed(_Library):
    def holds(self, filename: str) -> bool:
        return super().holds(filename) or "-packages/" in filename


LIBRARY = _Library(torch, torch_xla)
_INSTALLED = _Installed(torch, torch_xla)
_PACKAGE = torch_xla.__path__[0] + "/"


class Cause(NamedTuple):
    name: str
    message: str


UNKNOWN = Cause("unknown", "torch_xla's counters show it, but it came from no call that is watched")
EAGER = Cause("eager mode", "torch_xla's eager mode runs each op as a graph of its own")
GATHER = Cause("sharded tensor read", "a sharded tensor was gathered to be read on the host")
DYNAMO_COMPILING = Cause("dynamo compiling", "torch.compile is preparing a graph for openxla")
_DYNAMO_RUNNING = Cause("dynamo running", "torch.compile is running a compiled graph")
_DYNAMO_INPUTS = Cause("dynamo running", "the inputs of a compiled graph had to be computed first")
_EARLY = Cause(
    "early tensor access",
    "a tensor was read before the sync; move the read after it, or into xm.add_step_closure",
)
_SYNC_CALLERS = {
    "distributed/parallel_loader.py": Cause("parallel loader", "the loader ended a step"),
    "debug/profiler.py": Cause("profiler step", "a StepTrace ended"),
}


def cause_of(call: Call, fallback_op: str = "") -> Cause:
    """Call it on the launching thread. `fallback_op` is the last op that fell back to the CPU."""
    callers = _xla_callers()
    bridged = [function for file, function in callers if file == "_dynamo/dynamo_bridge.py"]
    if call == "warm up" or any(function.startswith("extract_") for function in bridged):
        return DYNAMO_COMPILING
    if call == "run cached":
        return _DYNAMO_RUNNING
    if call == "run stablehlo":
        return Cause("stablehlo", "an exported StableHLO program was called")
    if call == "fallback" and fallback_op != READ_OP:
        where = " in the backward pass" if in_backward() else ""
        op = fallback_op or "an op"
        return Cause("cpu fallback", f"{op} has no XLA lowering and ran on the CPU{where}")
    if call in ("read", "fallback"):
        return _EARLY
    if bridged:
        return _DYNAMO_INPUTS
    for file, _ in callers:
        if file in _SYNC_CALLERS:
            return _SYNC_CALLERS[file]
    if ("torch_xla.py", "_compile") in callers:
        return Cause("sync", "a torch_xla.compile region began or ended")
    if not callers or callers[-1][1] in ("sync", "mark_step"):
        return Cause("sync", "the program called torch_xla.sync or mark_step")
    return Cause("sync", f"torch_xla's {callers[-1][1]} synced")


def user_frames() -> list[str]:
    """Innermost first. Installed packages are folded too, but for the line that launched."""
    launching, own = LIBRARY.frames(limit=1), _INSTALLED.frames()
    if not own:
        return LIBRARY.frames()
    return own if launching == own[:1] else [*launching, "(library frames)", *own]


def _xla_callers() -> list[tuple[str, str]]:
    """torch_xla's files and functions since the user's innermost frame, innermost first."""
    callers = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and LIBRARY.holds(file := frame.f_code.co_filename):
        if file.startswith(_PACKAGE):
            callers.append((file.removeprefix(_PACKAGE), frame.f_code.co_name))
        frame = frame.f_back
    return callers
