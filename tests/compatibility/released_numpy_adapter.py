"""A whole adapter: it makes `adapters.inspect` work on NumPy arrays. See docs/architecture.md."""

from typing import Any

import numpy as np

from debug_agent.adapters.core.adapter import Adapter
from debug_agent.adapters.core.rows import Subject
from debug_agent.adapters.core.sites import Site
from debug_agent.adapters.core.trees import leaves
from debug_agent.adapters.native import summarize_array


class NumpyAdapter(Adapter):
    tensor_types = (np.ndarray,)

    def inspect(self, value: Any, site: Site, extras: tuple[Any, ...]) -> Any:
        order = site.watch and site.watch.orders.get("output")
        if order is None:
            return value
        recorder, call = self.runtime.recorder, self.runtime.clock.moment.next_call(site.name)
        for path, array in leaves(value, np.ndarray):
            subject = Subject(site.name, "output", path, "forward", array.dtype.name, array.shape)
            shot = recorder.shot(order, site, subject, call)
            if order.needs_summary:
                recorder.summary(shot, summarize_array(array, order.checksum))
            if order.needs_value and (lease := recorder.lease(shot, array.nbytes)):
                recorder.value(shot, array.copy(order="C"), lease, extras)
        return value
