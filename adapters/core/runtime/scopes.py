"""`adapters.scope`: a prefix for site names, and a site of its own."""

from collections.abc import Iterator
from contextvars import ContextVar

from debug_agent.adapters.core.base.blocks import contextmanager, nested
from debug_agent.adapters.core.base.guard import Guard
from debug_agent.adapters.core.model.sites import Sites
from debug_agent.adapters.core.record.recorder import Recorder
from debug_agent.adapters.core.record.spans import Span
from debug_agent.adapters.core.runtime.frameworks import Frameworks

prefix: ContextVar[str] = ContextVar("debug_agent_scope", default="")
"""The names of the open scopes, each followed by a dot."""


@contextmanager
def entered(
    name: str, source: str, guard: Guard, sites: Sites, recorder: Recorder, loaded: Frameworks
) -> Iterator[None]:
    """If a signal handler raises in `scope`'s own methods, this ends once the scope is dropped."""
    outer, adapters = prefix.get(), list(loaded.adapters.values())
    site = sites.declare(outer + name, "python", "scope", source)
    span, has_run = None, False
    try:
        prefix.set(site.name + ".")
        with guard:
            if site.request is not None and (traced := site.request.trace):
                timer = next(filter(None, (each.start_timer(site) for each in adapters)), None)
                span = Span(recorder, traced, site, "forward", timer)
            with nested(adapter.scope(site) for adapter in adapters):
                has_run = True
                yield
        if not has_run:  # an adapter has failed, and the names must be right all the same
            yield
        if span is not None:
            span.close()
    finally:
        prefix.set(outer)
