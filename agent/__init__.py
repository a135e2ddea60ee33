"""The per-node agent and the tools that read its store: `config` reads the TOML file, `daemon`
serves it to adapters, `store` keeps the results, and `cli` is the command line."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from debug_agent.agent.store.reader import open_store

__all__ = ["open_store"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads pyarrow and DuckDB on first use, since `status` and `check` need neither."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("debug_agent.agent.store.reader"), name)
