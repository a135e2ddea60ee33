"""Counts each outermost call of a VM function as a step."""

import threading

from debug_agent.adapters.sdk import Steps


class StepCounter(threading.local):
    def __init__(self, steps: Steps) -> None:
        self.depth = 0
        """How many instrumented VM calls are running. Gates inside them do not count a step."""
        self._steps = steps

    def function_called(self, name: str) -> None:
        # All functions count as one model. If only the first did, such as `prefill`, every later
        # call of `decode` would stay in step 0.
        if not self.depth:
            self._steps.model_called(self, name)
