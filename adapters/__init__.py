"""The API that a training program calls. `core` holds what all frameworks share, `native` the
statistics kernel, and each other folder one framework's adapter."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from debug_agent.adapters.api import (
        AttachError,
        attach,
        detach,
        flush,
        inspect,
        note,
        register_callback,
        scope,
        step,
    )
    from debug_agent.adapters.core.rules.stop import StopRun

__all__ = [
    "AttachError",
    "StopRun",
    "attach",
    "detach",
    "flush",
    "inspect",
    "note",
    "register_callback",
    "scope",
    "step",
]

if __name__ != "debug_agent.adapters":  # imported as `adapters` from the root of a checkout
    import_module("debug_agent.adapters.core.base.alias").install(__name__)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads the API on first use: `debug-agent run` imports us before the script."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api = import_module("debug_agent.adapters.api")
        stop = import_module("debug_agent.adapters.core.rules.stop")
        globals().update({public: (vars(stop) | vars(api))[public] for public in __all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
