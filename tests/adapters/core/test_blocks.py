"""Our `contextmanager` does what contextlib's does."""

import contextlib
import gc
import traceback
import weakref

import pytest

from debug_agent.adapters.core.base import blocks


def cleans_up(log):
    try:
        yield "value"
    finally:
        log.append("cleaned")


def swallows(log):
    with contextlib.suppress(Exception):
        yield


def replaces(log):
    try:
        yield
    except Exception as error:
        raise OSError from error


def fails_early(log):
    raise OSError
    yield


def never_yields(log):
    yield from ()


def yields_again(log):
    with contextlib.suppress(BaseException):
        yield
    yield


def outcome(decorator, function, error):
    log = []
    try:
        with decorator(function)(log) as value:
            log.append(value)
            if error:
                raise error
    except BaseException as raised:  # noqa: BLE001
        frames = [frame.name for frame in traceback.extract_tb(raised.__traceback__)]
        log.append((type(raised), type(raised) is error and frames))
    return log


@pytest.mark.parametrize("error", [None, ValueError, StopIteration, GeneratorExit, SystemExit])
@pytest.mark.parametrize(
    "function", [cleans_up, swallows, replaces, fails_early, never_yields, yields_again]
)
def test_it_agrees_with_contextlib(function, error):
    expected = outcome(contextlib.contextmanager, function, error)
    assert outcome(blocks.contextmanager, function, error) == expected


def test_an_open_block_in_a_cycle_is_collected():
    class Log(list):
        pass

    log = Log()
    log.append(blocks.contextmanager(cleans_up)(log))
    log[0].__enter__()
    reference = weakref.ref(log)
    del log
    gc.collect()
    assert reference() is None


def test_nested_enters_in_order_and_leaves_in_reverse():
    log = []

    @blocks.contextmanager
    def noting(name):
        log.append(name)
        yield
        log.append(name.upper())

    with blocks.nested(iter([noting("a"), None, noting("b")])):
        log.append("-")
    assert "".join(log) == "ab-BA"
