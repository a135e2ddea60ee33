"""How a run's name reaches a process, and how one is made up."""

import hashlib
import os
import time

RUN_VARIABLE = "DEBUG_AGENT_RUN"

LAUNCH_VARIABLE = "DEBUG_AGENT_LAUNCH"
"""Set by `debug-agent run`: the name to use unless the ranks span nodes and have a better one."""


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
