"""What users rely on, one line for each thing.

    python -m tests.compatibility.promises

adds what is new to the files in promised/. It never takes a line away.
"""

import inspect
from pathlib import Path
from pkgutil import resolve_name

import typer

from debug_agent import adapters, agent
from debug_agent.agent.cli import app
from debug_agent.agent.config.schema import Config
from debug_agent.agent.store.reader import Store
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.diagnosis.kinds import KINDS as RULE_KINDS
from debug_agent.protos import enums
from debug_agent.protos.health import HEALTH_FIGURES
from tests.agent.cli.test_reference import commands, flags

PROMISED = Path(__file__).with_name("promised")

STORE_METHODS = ("runs", "find_run", "query", "load")
SHOWN_IN_THE_DOCS = [
    "debug_agent.adapters.bisect:bisect",
    "debug_agent.adapters.torch:DebugPass",
    *(f"debug_agent.adapters.sdk:{name}" for name in ("Adapter", "ArrayAdapter", "Record")),
    "debug_agent.adapters.sdk:summarize_array",
    *(f"debug_agent.agent.analysis.diff:{name}" for name in ("Side", "diff")),
    *(
        f"debug_agent.protos.histogram:Histogram.{name}"
        for name in ("merge", "from_row", "underflow", "overflow", "imbalance")
    ),
]
"""Names that import JAX, torch_xla or TVM are left to the tests of those adapters."""


def python():
    public = {f"{m.__name__}.{n}": getattr(m, n) for m in (adapters, agent) for n in m.__all__}
    public |= {f"Store.{name}": getattr(Store, name) for name in STORE_METHODS}
    public |= {name: resolve_name(name) for name in SHOWN_IN_THE_DOCS}
    for name, value in public.items():
        if inspect.isclass(value):
            yield name
            bases = value.__mro__[1:-1] if name not in SHOWN_IN_THE_DOCS else ()
            yield from (f"{name} is a {base.__name__}" for base in bases)
            continue
        parameters = inspect.signature(value).parameters.values()
        # A new parameter without a default changes this line.
        yield f"{name}({', '.join(p.name for p in parameters if p.default is p.empty)})"
        for place, p in enumerate(parameters):
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                yield f"{name} takes {p.name} in place {place}"
            if p.kind is not p.POSITIONAL_ONLY:
                is_plain = p.default in (p.empty, None, ()) or isinstance(p.default, int | float)
                yield f"{name} takes {p.replace(annotation=p.empty) if is_plain else p.name}"


def command_line():
    group = typer.main.get_command(app)
    for name, command in [("debug-agent", group), *commands(group)]:
        yield name
        yield from (f"{name} {flag}" for flag in flags(command))


def config():
    schema = Config.model_json_schema()
    for section, about in schema["properties"].items():
        named = about.get("additionalProperties")
        keys = schema["$defs"][(named or about)["$ref"].rpartition("/")[2]]["properties"]
        yield from (f"[{section}{'.NAME' * bool(named)}] {key}" for key in keys)
    for kind in ("ACTIONS", "TENSORS", "STEP_SOURCES", "RESPONSES", "STATISTICS"):
        yield from (f"{kind.lower()}: {word}" for word in getattr(enums, kind))
    yield from (f"conditions: {when}" for when in RULE_KINDS)
    yield from (f"health figures: {name}" for name in HEALTH_FIGURES)


def columns():
    for table, schema in SCHEMAS.items():
        yield from (f"{table}.{field.name}: {field.type}" for field in schema)


KINDS = {kind.__name__: kind for kind in (python, command_line, config, columns)}


def promised(kind):
    return set((PROMISED / f"{kind}.txt").read_text().splitlines())


if __name__ == "__main__":
    for kind, current in KINDS.items():
        (path := PROMISED / f"{kind}.txt").touch()
        path.write_text("\n".join(sorted(promised(kind).union(current()))) + "\n")
