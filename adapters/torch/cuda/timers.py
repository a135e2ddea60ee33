"""Spans on a GPU. The host only queues work there, so they are timed by events, read later."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from debug_agent.adapters import sdk
from debug_agent.adapters.torch.measure.streams import AllStreams, Streams

MAX_WAITING = 4096

_Timed = tuple[Streams, Any, Any, Callable[[int], None], Callable[[str], None]]


class Timers:
    def __init__(self, streams: AllStreams, reader: sdk.Worker) -> None:
        self._streams = streams
        self._reader = reader
        self._waiting: deque[_Timed] = deque()

    def start(self) -> sdk.Timer | None:
        """Times the current stream. None if no GPU is in use, or an event would be captured."""
        streams = self._streams.in_use()
        if streams is None or streams.is_capturing():
            return None
        began = streams.mark(stream := streams.current(), timed=True)

        def stop(deliver: Callable[[int], None], lost: Callable[[str], None]) -> None:
            if streams.is_capturing():
                lost("the span ended inside the capture of a CUDA graph")
                return
            self._waiting.append((streams, began, streams.mark(stream, timed=True), deliver, lost))
            if len(self._waiting) >= MAX_WAITING:
                self.send()

        return stop

    def send(self) -> None:
        waiting, self._waiting = self._waiting, deque()
        for timed in waiting:
            self._reader.submit(partial(_read, *timed))


def _read(
    streams: Streams,
    began: Any,
    ended: Any,
    deliver: Callable[[int], None],
    lost: Callable[[str], None],
) -> None:
    try:
        streams.wait(ended)
        with streams.from_our_thread():
            milliseconds = began.elapsed_time(ended)
    except BaseException as error:
        lost(f"reading the device's time failed with {type(error).__name__}")
        raise
    deliver(round(milliseconds * 1e6))
