"""The action `trace`: how long a site took, on the host or on a device."""

import time

from debug_agent.adapters.core.model.probes import Probes
from debug_agent.adapters.core.model.sites import Site
from debug_agent.adapters.core.record.access import Later
from debug_agent.adapters.core.record.recorder import Recorder

Timer = Later[int]
"""A timer that is running on a device. Calling it stops it, and asks for the nanoseconds."""


class Span:
    """Times a site, from its construction until `close`."""

    def __init__(
        self, recorder: Recorder, probes: Probes, site: Site, phase: str, timer: Timer | None
    ) -> None:
        self._recorder, self._probes, self._site, self._phase = recorder, probes, site, phase
        self._timer = timer
        self._start, self._began = recorder.stamp(), time.perf_counter_ns()

    def close(self) -> None:
        on_host = time.perf_counter_ns() - self._began
        recorder, probes = self._recorder, self._probes
        store = recorder.open_span(probes, self._site, self._phase, self._start)
        if self._timer is None:
            store(on_host)
            return
        # A scope may be the host's own work, such as loading data; a module only queues work.
        least = on_host if self._site.type == "scope" else 0
        self._timer(
            lambda on_device: store(max(on_device, least)),
            lambda reason: recorder.lose("spans", reason, probes),
        )
