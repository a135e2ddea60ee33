"""The part that runs inside the other process, on its main thread, between two bytecodes.

It is run from its path, and imports only the standard library, since our package may be missing
there. The call may come at any time after it was sent, or in a forked child. It does nothing unless
a request for this very process is still waiting.

Between two bytecodes the interpreter is safe, but a framework may be in the middle of something.
So the request waits, by a trace function, until the program is back in its own code.
"""

import json
import os
import signal
import stat
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

REQUEST, TAKEN, ANSWER = "request", "taken", "answer"
"""The files in a mailbox, the private directory that `attach` shares with one process. The process
takes a request by renaming it, and `attach` withdraws it by removing it; only one can succeed."""

_FRAMEWORKS = ("torch.", "torch_xla.", "jax.", "tvm.", "deepspeed.", "megatron.core.")
_AROUND_WHOLE_PROGRAMS = (
    *("torch.distributed.elastic.", "torch.multiprocessing.", "torch.utils._contextlib."),
    *("torch.amp.autocast_mode.", "torch_xla.distributed.xla_multiprocessing."),
    *("torch_xla._internal.pjrt.", "torch_xla.torch_xla."),
)


def environment_of(pid: int) -> dict[str, str]:
    """The environment at process start, which the process and `attach` both see alike."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def mailbox_of(pid: int) -> Path:
    folder = environment_of(pid).get("TMPDIR", "")
    is_usable = folder.startswith("/") and os.access(folder, os.W_OK)
    return Path(folder if is_usable else "/tmp", f"debug-agent-attach-{os.getuid()}-{pid}")


def is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o77


def _waiting_request() -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        if is_private(mailbox := mailbox_of(os.getpid())):
            request: dict[str, Any] = json.loads((mailbox / REQUEST).read_bytes())
            return request if time.time() < request["expires"] else None
    return None


def _take_request() -> dict[str, Any] | None:
    with suppress(OSError):
        if (request := _waiting_request()) is not None:
            mailbox = mailbox_of(os.getpid())
            (mailbox / REQUEST).rename(mailbox / TAKEN)
            return request
    return None


def _answer(**answer: str) -> None:
    with suppress(OSError):
        mailbox = mailbox_of(os.getpid())
        (mailbox / TAKEN).write_text(json.dumps(answer))
        (mailbox / TAKEN).rename(mailbox / ANSWER)


def _carry_out() -> None:
    if (request := _take_request()) is None:
        return
    try:
        late = import_module("debug_agent.adapters.late")
    except BaseException as error:
        if _came_from_a_signal(error):
            _answer(refusal="a signal has interrupted us; try again")
            raise
        _answer(
            refusal=f"its Python cannot import us ({error}); install or upgrade ml-debug-agent in "
            f"the environment of {sys.executable}"
        )
    else:
        late.carry_out(request, _answer)


def _came_from_a_signal(error: BaseException) -> bool:
    """Whether one of the program's signal handlers raised `error` while our code was running."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in handlers for frame, _ in frames)


def _is_busy(frame: FrameType) -> bool:
    """Whether the frame is in a framework, in debug-agent, or midway through a package import."""
    module, code = f"{frame.f_globals.get('__name__')}.", frame.f_code
    if module.startswith((*_FRAMEWORKS, "debug_agent.")):
        return not module.startswith(_AROUND_WHOLE_PROGRAMS)
    return code.co_name == "<module>" and module != "__main__." and "-packages/" in code.co_filename


def _quiet_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that has no busy frame outside it, and is not part of `import` itself."""
    quiet = frame
    while frame is not None:
        if _is_busy(frame) or (frame is quiet and "<frozen importlib" in frame.f_code.co_filename):
            quiet = frame.f_back
        frame = frame.f_back
    return quiet


class _Wait:
    """Traces a quiet frame and its callers, until one of them reaches its next line."""

    is_debug_agents = True

    def __init__(self, frame: FrameType, expires: float) -> None:
        self._frames = [outer for outer, _ in traceback.walk_stack(frame)]
        self._expires = expires
        for outer in self._frames:
            outer.f_trace = self._on_event
        sys.settrace(self)

    def __call__(self, _frame: FrameType, _event: str, _value: object) -> None:
        if time.time() >= self._expires:
            self.stop()
        elif self._frames:  # a trace function that we have interrupted may have put itself back
            self._frames[0].f_trace = self._on_event

    def stop(self) -> None:
        if sys.gettrace() is self:
            sys.settrace(None)
        while self._frames:
            self._frames.pop().f_trace = None

    def _on_event(self, _frame: FrameType, event: str, _value: object) -> Any:
        if event != "exception":
            self.stop()
            _carry_out()


def _arrive() -> None:
    if (request := _waiting_request()) is None:
        return
    tracer: Any = sys.gettrace()
    owner = getattr(tracer, "__self__", tracer)
    if getattr(owner, "is_debug_agents", False):  # an adapter's, or that of a withdrawn request
        owner.stop()
    elif tracer is not None:
        if _take_request():
            _answer(refusal="a debugger or a coverage tool is tracing it; stop that first")
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    if (quiet := _quiet_frame(frame)) is not None:
        _Wait(quiet, request["expires"])


if not globals().get("__package__"):  # run from its path, and not imported by the command
    _arrive()
