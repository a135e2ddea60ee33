"""Lets a model run unseen, as in a replay, or while a library learns its shapes."""

from collections.abc import Callable, Iterator
from typing import Any

from debug_agent.adapters import sdk


@sdk.contextmanager
def muted(steps: sdk.Steps, sites: sdk.Sites) -> Iterator[None]:
    """What runs inside does not become a model, count steps, or have anything stored."""
    restore, discovers = sites.stand_in(steps.plan, ()), sites.discovers
    try:
        steps.script, sites.discovers = _Silence(), False
        yield
    finally:
        steps.script, sites.discovers = None, discovers
        restore()


class _Silence:
    def model_called(self, model: object, name: str) -> None: ...
    def signal(self, source: str, owner: object) -> None: ...
    def after_each_run(self, use: Callable[[Any], None], value: object) -> None: ...
