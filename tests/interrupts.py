"""Lands a signal at every point of our code where Python would run a handler, one at a time."""

import dis
import itertools
import signal
import sys
import traceback


def may_run_handlers(frame, event, called):
    """Not as a generator is closed, nor as a `with` statement enters. Newer Pythons report these
    like a generator going on and like a call of `__enter__`, so there we skip those too."""
    is_told_apart = sys.version_info < (3, 12)
    if event == "call":
        opcode, is_after_yield = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        return opcode == dis.opmap["RESUME"] and (is_told_apart or not is_after_yield)
    return event == "c_return" and (is_told_apart or called.__name__ != "__enter__")


def interrupted(work, error=TimeoutError):
    """Calls `work` until no point is left. Yields each point while its exception is being handled,
    as a program's `except` block would see things, and calls `work` once undisturbed after it."""
    seen, last = set(), []

    def handler(number, frame):
        raise error("interrupted")

    def profile(frame, event, called):
        if not may_run_handlers(frame, event, called):
            return
        stack = traceback.walk_stack(frame)
        inside = list(itertools.takewhile(lambda at: at[0].f_code is not work.__code__, stack))
        ours = ["debug_agent" in at.f_globals.get("__name__", "") for at, _ in inside]
        point = event, *((at.f_code, at.f_lasti) for at, _ in inside[:3])
        if any(ours) and point not in seen:
            seen.add(point)
            last[:] = [f"{at.f_code.co_filename}:{line}" for at, line in inside[:5]]
            signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, handler)
    while True:
        last.clear()
        try:
            sys.setprofile(profile)
            work()
        except (error, ValueError) as raised:  # jaxlib's caches quote it in a ValueError
            assert f"{error.__name__}: interrupted" in f"{type(raised).__name__}: {raised}"
            yield list(last)
        else:
            assert not last, f"the exception was lost in {last}"
            return
        finally:
            sys.setprofile(None)
        work()
