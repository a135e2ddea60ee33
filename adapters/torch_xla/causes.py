"""Why a graph is launched, read from the call and from the library frames that led to it."""

import sys
from types import FrameType
from typing import NamedTuple

import torch_xla

from debug_agent.adapters.torch.compat import in_backward
from debug_agent.adapters.torch_xla import compat
from debug_agent.adapters.torch_xla.frames import LIBRARY
from debug_agent.adapters.torch_xla.launches import Call

READ_OP = "aten::_local_scalar_dense"
_PACKAGE = torch_xla.__path__[0] + "/"


class LaunchCause(NamedTuple):
    name: str
    message: str


UNKNOWN = LaunchCause(
    "unknown", "torch_xla's counters show it, but it came from no call that is watched"
)
EAGER = LaunchCause("eager mode", "torch_xla's eager mode runs each op as a graph of its own")
GATHER = LaunchCause("sharded tensor read", "a sharded tensor was gathered to be read on the host")
DYNAMO_COMPILING = LaunchCause("dynamo compiling", "torch.compile is preparing a graph for openxla")
_DYNAMO_RUNNING = LaunchCause("dynamo running", "torch.compile is running a compiled graph")
_DYNAMO_INPUTS = LaunchCause(
    "dynamo running", "the inputs of a compiled graph had to be computed first"
)
_EARLY = LaunchCause(
    "early tensor access",
    "a tensor was read before the sync; move the read after it, or into xm.add_step_closure",
)
_SYNC_CALLERS = {
    "distributed/parallel_loader.py": LaunchCause("parallel loader", "the loader ended a step"),
    "debug/profiler.py": LaunchCause("profiler step", "a StepTrace ended"),
}


def cause_of(call: Call, fallback_op: str = "") -> LaunchCause:
    """Call it on the launching thread. `fallback_op` is the last op that fell back to the CPU."""
    callers = _xla_callers()
    bridged = [function for file, function in callers if file == compat.DYNAMO_BRIDGE]
    if call == "warm up" or any(function.startswith("extract_") for function in bridged):
        return DYNAMO_COMPILING
    if call == "run cached":
        return _DYNAMO_RUNNING
    if call == "run stablehlo":
        return LaunchCause("stablehlo", "an exported StableHLO program was called")
    if call == "fallback" and fallback_op != READ_OP:
        where = " in the backward pass" if in_backward() else ""
        op = fallback_op or "an op"
        return LaunchCause("cpu fallback", f"{op} has no XLA lowering and ran on the CPU{where}")
    if call in ("read", "fallback"):
        return _EARLY
    if bridged:
        return _DYNAMO_INPUTS
    for file, _ in callers:
        if file in _SYNC_CALLERS:
            return _SYNC_CALLERS[file]
    if compat.COMPILE_REGION in callers:
        return LaunchCause("sync", "a torch_xla.compile region began or ended")
    if not callers or callers[-1][1] in ("sync", "mark_step"):
        return LaunchCause("sync", "the program called torch_xla.sync or mark_step")
    return LaunchCause("sync", f"torch_xla's {callers[-1][1]} synced")


def _xla_callers() -> list[tuple[str, str]]:
    """torch_xla's files and functions since the user's innermost frame, innermost first."""
    callers = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and LIBRARY.holds(file := frame.f_code.co_filename):
        if file.startswith(_PACKAGE):
            callers.append((file.removeprefix(_PACKAGE), frame.f_code.co_name))
        frame = frame.f_back
    return callers
