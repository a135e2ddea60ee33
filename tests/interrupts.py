"""Lands a signal at every point of our code where Python would run a handler, one at a time."""

import dis
import itertools
import signal
import sys
import traceback


def interrupted(work, error=TimeoutError):
    """Calls `work` until no point is left. Yields each point while its exception is being handled,
    as a program's `except` block would see things, and calls `work` once undisturbed after it."""
    seen, last = set(), []

    def handler(number, frame):
        raise error("interrupted")

    def profile(frame, event, _):
        # A generator that is being closed reports a call too, but no handler runs there.
        is_start = event == "call" and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RESUME"]
        if not (is_start or event == "c_return"):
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
        except error:
            yield list(last)
        else:
            assert not last, f"the exception was lost in {last}"
            return
        finally:
            sys.setprofile(None)
        work()
