"""Makes `import adapters` give `debug_agent.adapters`, unless another project has that name."""

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def _load() -> None:
    # A package beside this file, or anything earlier on the path, has won already.
    here = Path(__file__).resolve().parent
    other = PathFinder.find_spec(__name__, [p for p in sys.path if Path(p).resolve() != here])
    if other is None:
        import_module("debug_agent.adapters.core.base.alias").install(__name__)
        return
    module = sys.modules[__name__] = module_from_spec(other)
    if other.loader is not None:
        other.loader.exec_module(module)


_load()
