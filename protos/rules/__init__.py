"""The kinds of rule. Each file here whose class is named `Kind` adds a value for `when`, and
declares its config keys, its defaults and its test. The agent and the adapters both load them."""

import pkgutil
from importlib import import_module

from debug_agent.protos.rules.condition import Condition

_MODULES = {m.name: import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)}

KINDS: dict[str, type[Condition]] = {
    name: module.Kind for name, module in _MODULES.items() if hasattr(module, "Kind")
}
