"""`adapters.scope`: a prefix for site names, and a site of its own."""

import time
from contextlib import ExitStack
from contextvars import ContextVar

from debug_agent.adapters.core.runtime import Runtime

prefix: ContextVar[str] = ContextVar("debug_agent_scope", default="")
"""The names of the open scopes, each followed by a dot."""


def enter(runtime: Runtime, name: str, source: str, stack: ExitStack) -> None:
    """Opens a scope that lasts until `stack` is closed."""
    runtime.begin_step()
    site = runtime.sites.declare(prefix.get() + name, "python", "scope", source)
    stack.callback(prefix.set, prefix.get())
    prefix.set(site.name + ".")
    if site.watch is not None and (traced := site.watch.trace):
        start, began = runtime.recorder.stamp(), time.perf_counter_ns()
        stack.callback(
            lambda: runtime.recorder.span(
                traced, site, "forward", start, time.perf_counter_ns() - began
            )
        )
    for adapter in runtime.frameworks.adapters.values():
        if (context := adapter.scope(site)) is not None:
            stack.enter_context(context)
