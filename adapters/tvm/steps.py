"""Counts each outermost call of a VM function as a step."""

import threading

from debug_agent.adapters.core.runtime import Runtime


class Steps(threading.local):
    def __init__(self, runtime: Runtime) -> None:
        self.depth = 0
        """How many calls of instrumented VMs are running, whose gates must not count again."""
        self._runtime = runtime

    def function_called(self, name: str) -> None:
        # All functions count as one model: `prefill` must not leave `decode` in step 0 for ever.
        if not self.depth:
            self._runtime.model_called(self, name)
