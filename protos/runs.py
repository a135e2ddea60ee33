"""How a run's name reaches a process, and how one is made up."""

import hashlib
import time

RUN_VARIABLE = "DEBUG_AGENT_RUN"

LAUNCH_VARIABLE = "DEBUG_AGENT_LAUNCH"
"""Set by `debug-agent run`: the name to use unless the ranks span nodes and have a better one."""


def run_name(started: float, unique: str) -> str:
    """A name that sorts by start time (UTC) and differs wherever `unique` does."""
    digest = hashlib.sha256(unique.encode(errors="replace")).hexdigest()[:6]
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(started))}-{digest}"
