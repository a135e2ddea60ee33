"""The layout of a gate vector: the int32 vector that a launch is given as its hidden argument.

The gates are those of the step that dispatched the launch, however much later the launch runs.
native/handler.cc reads the same layout.
"""

from debug_agent.adapters.jax.trace.taps import NOTE, Tap
from debug_agent.adapters.sdk import SiteRequest

LAUNCH = 0
"""The launch's number, or 0 if every gate is shut."""
DEVICE = 1
"""The partition that holds this copy."""
ROWS = 2
"""On the portable path, how many readings have been made."""
GATES = 3
"""The index of the first gate. Each tap has one gate, made of these bits:"""

COUNT, SUMMARY, CHECKSUM, VALUE, VALUE_IF_NONFINITE, TIME, HISTOGRAM = (1 << n for n in range(7))

ON_HOST = VALUE | VALUE_IF_NONFINITE | TIME
"""On the portable path, each of these needs a conditional and a Python callback."""
EVERYTHING = COUNT | SUMMARY | CHECKSUM | HISTOGRAM | ON_HOST


def gate_of(asked: SiteRequest | None, tap: Tap) -> int:
    if asked is None:
        return 0
    if tap.tensor == NOTE:
        return COUNT | SUMMARY
    if tap.tensor == "extra":
        return VALUE if any(request.call for request in asked.tensors.values()) else 0
    gate = TIME if tap.edge and asked.trace else 0
    if "grad" in asked.tensors and tap.edge == "end" and tap.phase == "forward":
        gate |= COUNT  # a gradient takes the number of its forward call
    if (request := asked.tensors.get(tap.tensor)) is not None:
        gate |= COUNT | SUMMARY * request.needs_summary | CHECKSUM * request.checksum
        gate |= HISTOGRAM * request.histogram
        gate |= (
            VALUE * request.needs_value | (SUMMARY | VALUE_IF_NONFINITE) * request.keeps_nonfinite
        )
    return gate
