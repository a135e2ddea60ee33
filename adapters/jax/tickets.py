"""The layout of a ticket: the int32 vector that a launch is given as its hidden argument.

Its gates belong to the step in which it was dispatched, however much later it runs.
native/handler.cc reads the same layout.
"""

from debug_agent.adapters.core.probes import Watch
from debug_agent.adapters.jax.taps import Tap

LAUNCH = 0
"""The launch's number, or 0 if every gate is shut."""
DEVICE = 1
"""The partition that holds this copy."""
ROWS = 2
"""On the portable path, how many readings have been made."""
GATES = 3
"""Then a gate for each tap, of these bits:"""

COUNT, SUMMARY, CHECKSUM, VALUE, VALUE_IF_NONFINITE, TIME = (1 << bit for bit in range(6))


def gate_of(watch: Watch | None, tap: Tap) -> int:
    if watch is None:
        return 0
    if tap.tensor == "extra":
        return VALUE if any(order.call for order in watch.orders.values()) else 0
    gate = TIME if tap.edge and watch.trace else 0
    if "grad" in watch.orders and tap.edge == "end" and tap.phase == "forward":
        gate |= COUNT  # a gradient takes the number of its forward call
    if (order := watch.orders.get(tap.tensor)) is not None:
        gate |= COUNT | SUMMARY * order.needs_summary | CHECKSUM * order.checksum
        gate |= VALUE * order.needs_value | (SUMMARY | VALUE_IF_NONFINITE) * order.keeps_nonfinite
    return gate
