"""NumPy, imported at first use: `debug-agent check` needs only the names of rules and figures."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["np"]

if TYPE_CHECKING:
    import numpy as np
else:

    class _Deferred:
        def __getattr__(self, name: str) -> object:
            return vars(self).setdefault(name, getattr(import_module("numpy"), name))

    np = _Deferred()
