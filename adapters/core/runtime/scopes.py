"""`adapters.scope`: a prefix for site names, and a site of its own."""

from contextlib import ExitStack
from contextvars import ContextVar

from debug_agent.adapters.core.model.sites import Sites
from debug_agent.adapters.core.record.recorder import Recorder
from debug_agent.adapters.core.record.spans import Span
from debug_agent.adapters.core.runtime.frameworks import Frameworks

prefix: ContextVar[str] = ContextVar("debug_agent_scope", default="")
"""The names of the open scopes, each followed by a dot."""


def enter(
    name: str, source: str, stack: ExitStack, sites: Sites, recorder: Recorder, loaded: Frameworks
) -> None:
    """Opens a scope that lasts until `stack` is closed."""
    site = sites.declare(prefix.get() + name, "python", "scope", source)
    stack.callback(prefix.set, prefix.get())
    prefix.set(site.name + ".")
    if site.request is not None and (traced := site.request.trace):
        timers = (adapter.start_timer(site) for adapter in loaded.adapters.values())
        stack.callback(
            Span(recorder, traced, site, "forward", next(filter(None, timers), None)).close
        )
    for adapter in loaded.adapters.values():
        if (context := adapter.scope(site)) is not None:
            stack.enter_context(context)
