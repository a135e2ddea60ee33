"""Learns which line makes each autograd node between the model and `backward`.

Autograd keeps that only in anomaly mode, which is slow and changes the whole process. A torch
function mode would put our frame into the program's warnings. So Python's own line tracing runs,
on one thread, and only until it has seen each shape of loss once.
"""

import bisect
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any

from debug_agent.adapters import sdk
from debug_agent.adapters.torch import compat
from debug_agent.adapters.torch.modules.ops import LIBRARY, user_frames

MAX_EVENTS = 20_000
"""In the whole run, which bounds the cost."""
MAX_EVENTS_AT_ONCE = 4_000


class Lines:
    is_debug_agents = True
    """Tells `debug-agent attach`, which traces too, that it may call `stop`."""

    def __init__(self, guard: sdk.Guard) -> None:
        self._guard = guard
        self._known: dict[tuple[type, ...], list[list[str]]] = {}
        """By the types of a loss's nodes: the frames of each."""
        self._is_learning = True
        self._events_left, self._stop_at = MAX_EVENTS, 0
        self._marks: list[tuple[int, list[str]]] = []
        """For each line that has made nodes, the number after its last node, and its frames."""
        self._frames: list[str] = []
        self._number = 0
        self._tracer = self._trace

    def start(self) -> None:
        """A debugger's or a coverage tool's tracing is left alone."""
        if self._is_learning and self._events_left > 0 and sys.gettrace() is None:
            self._number, self._frames = compat.sequence_number(), user_frames()
            self._stop_at = max(self._events_left - MAX_EVENTS_AT_ONCE, 0)
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if frame.f_trace is None and not LIBRARY.holds(frame.f_code.co_filename):
                    frame.f_trace = self._tracer
            sys.settrace(self._tracer)

    def stop(self) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(None)
            self._mark()
            for frame, _ in traceback.walk_stack(sys._getframe()):
                if frame.f_trace is self._tracer:
                    frame.f_trace = None

    def of(self, nodes: Sequence[Any]) -> list[list[str]]:
        """The frames of each node, given in the order in which they were made; empty if unknown."""
        self.stop()
        marks, self._marks, shape = self._marks, [], tuple(map(type, nodes))
        if shape not in self._known and marks:
            ends = [end for end, _ in marks]
            places = (bisect.bisect_right(ends, compat.node_number(node)) for node in nodes)
            self._known[shape] = [marks[at][1] if at < len(marks) else [] for at in places]
        self._is_learning = bool(nodes) and (shape not in self._known or bool(marks))
        return self._known.get(shape) or [[] for _ in nodes]

    def _mark(self) -> None:
        if (number := compat.sequence_number()) != self._number:
            self._number = number
            self._marks.append((number, self._frames))

    def _trace(self, frame: FrameType, event: str, _argument: object) -> Any:
        self._events_left -= 1
        if self._events_left < self._stop_at:
            self.stop()
        if sys.gettrace() is not self._tracer or LIBRARY.holds(frame.f_code.co_filename):
            return None
        with self._guard:
            self._mark()
            self._frames = user_frames(frame.f_back if event == "return" else frame)
        return self._tracer
