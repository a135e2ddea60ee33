"""The on/off environment variables that adapters read."""

import os

DISABLE = "DEBUG_AGENT_DISABLE"
"""The API does nothing."""

PORTABLE = "DEBUG_AGENT_PORTABLE"
"""CPU tensors take the path meant for accelerators."""

STRICT = "DEBUG_AGENT_STRICT"
"""Our own failures are raised into the program instead of reported."""


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")
