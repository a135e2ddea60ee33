"""`debug-agent run` puts this folder on PYTHONPATH, so that every Python process attaches.

The runtime stays dormant until a model runs: launchers and helper processes never become ranks.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _attach() -> None:
    try:
        from debug_agent.adapters.core.session import session
    except ImportError as error:
        sys.stderr.write(
            f"debug-agent: {sys.executable} is not probed ({error}); "
            "install ml-debug-agent in its environment\n"
        )
    else:
        session.open_on_first_import()


try:
    _run_shadowed_sitecustomize()
finally:
    _attach()
