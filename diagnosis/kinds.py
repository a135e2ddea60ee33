"""The kinds of rule. The class `Kind` in a folder's `rule.py` adds a value for `when`, and declares
its config keys, its defaults and its test. The agent and the adapters both load them."""

from importlib import import_module
from pathlib import Path

from debug_agent.diagnosis.condition import Condition

_FOUND = [
    import_module(f"{__package__}.{path.parent.name}.rule").Kind
    for path in Path(__file__).parent.glob("*/rule.py")
]

KINDS: dict[str, type[Condition]] = {k.when: k for k in sorted(_FOUND, key=lambda k: k.when)}
