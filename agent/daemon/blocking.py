"""Calls that may never return, as to a hung file system, and must not hold up the exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(work: Callable[[], T]) -> "asyncio.Future[T]":
    """Like `asyncio.to_thread`, but on a daemon thread, so a hung call cannot block the exit."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def main() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # noqa: BLE001  (raised again where it is awaited)
            result.set_exception(error)

    threading.Thread(target=main, name="background", daemon=True).start()
    return asyncio.wrap_future(result)
