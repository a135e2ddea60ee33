"""The PyTorch adapter: module, `inspect` and op sites, on the host or on an accelerator.
`compiled` carries sites into torch.compile's graphs, and `graphs` lists fx graphs."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from debug_agent.adapters.torch.graphs.debug_pass import DebugPass

__all__ = ["DebugPass"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Loads `DebugPass` on first use: attaching should not pay for fx's passes."""
        if name != "DebugPass":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.graphs.debug_pass").DebugPass
