"""The one boundary between our failures and the user's program."""

import logging
import traceback
from pathlib import Path
from types import TracebackType

from debug_agent.adapters.core import switches

MAX_PROBLEMS = 20

# Not `warnings`: under `-W error` a warning would raise into the program.
log = logging.getLogger("debug_agent")


class Guard:
    """`with guard:` swallows and reports an exception. Never run the user's own code inside it."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}
        self._strict = switches.is_on(switches.STRICT)

    def __enter__(self) -> None:
        return None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool:
        if error is None or self._strict or not isinstance(error, Exception):
            return False
        *_, (frame, line) = traceback.walk_tb(trace)
        where = f"{Path(frame.f_code.co_filename).name}:{line}"
        self.report(f"{type(error).__name__} at {where}, ignored: {error}", key=where)
        return True

    def report(self, problem: str, key: str | None = None) -> None:
        """Logs a problem once for each `key`, and keeps it for `status`."""
        key = key or problem
        if key not in self.problems and len(self.problems) < MAX_PROBLEMS:
            self.problems[key] = problem[:1000]
            log.warning("debug-agent: %s", self.problems[key])
