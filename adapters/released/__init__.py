"""Keeps adapters that were written against release 0.1.0 working. Nothing of ours uses this.
Here are the modules that have moved; `members` has the attributes that were renamed."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_CORE = "debug_agent.adapters.core."

_MOVED = {
    **{n: f"base.{n}" for n in ("alias", "budget", "frames", "guard", "imports", "switches")},
    **{n: f"base.{n}" for n in ("trees", "worker")},
    **{n: f"model.{n}" for n in ("clock", "identity", "plan", "sites")},
    **{
        n: f"runtime.{n}" for n in ("adapter", "explain", "frameworks", "notes", "report", "scopes")
    },
    **{n: f"transport.{n}" for n in ("link", "outbox")},
    "portable": "record.portable",
    "probes": "model.probes model.requests",
    "recorder": "record.recorder record.callbacks record.step_readings transport.outbox",
    "rows": "transport.rows model.slots",
}
"""Each old module of the core, with the modules that now hold what it held."""


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        moved = fullname.startswith(_CORE) and fullname.removeprefix(_CORE) in _MOVED
        return ModuleSpec(fullname, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(_CORE)
        for new in _MOVED[old].split():
            held = vars(import_module(_CORE + new))
            vars(module).update({name: held[name] for name in held if not name.startswith("_")})
        vars(module).update(import_module(f"{__name__}.members").RENAMED.get(old, {}))


def install() -> None:
    """Last on the path, so that it is only asked for modules that do not exist."""
    sys.meta_path.append(_MovedModules())
