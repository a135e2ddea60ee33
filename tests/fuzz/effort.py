"""How hard the fuzz tests try. `FUZZ=20 pytest tests/fuzz` tries 20 times as many inputs."""

import os
import resource
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

SCALE = int(os.environ.get("FUZZ", "1"))
MORE_MEMORY = 4 << 30
"""Address space, of which Arrow takes a gigabyte at a time and never gives any back."""

in_time = pytest.mark.timeout(180 * SCALE, func_only=True)


def examples(count):
    """Few examples means costly ones, which would take minutes to shrink."""
    phases = [Phase.explicit, Phase.generate, *[Phase.shrink] * (count >= 100)]
    return settings(
        max_examples=count * SCALE, phases=phases, suppress_health_check=list(HealthCheck)
    )


def cap_memory(pid):
    """Lets the process grow by MORE_MEMORY at most. Returns the limits that it had."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[5])
    before = resource.prlimit(pid, resource.RLIMIT_DATA)
    cap = pages * resource.getpagesize() + MORE_MEMORY
    if before[0] == resource.RLIM_INFINITY or cap < before[0]:
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, before[1]))
    return before
