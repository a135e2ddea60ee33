"""What users and other versions rely on, one line for each thing.

    python -m tests.compatibility.promises

adds what is new to the files in promised/. It never takes a line away.
"""

import inspect
from pathlib import Path

import typer
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from debug_agent import adapters, agent
from debug_agent.agent.cli import app
from debug_agent.agent.config.schema import Config
from debug_agent.agent.store.reader import Store
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.protos import summary, tables, wire_pb2, words
from debug_agent.protos.health import HEALTH_FIGURES
from tests.agent.cli.test_reference import commands, flags

PROMISED = Path(__file__).with_name("promised")


def wire():
    file = FileDescriptorProto.FromString(wire_pb2.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for m in service.method:
            sends = f"{'stream ' * m.client_streaming}{m.input_type}"
            gets = f"{'stream ' * m.server_streaming}{m.output_type}"
            yield f"rpc {file.package}.{service.name}.{m.name}({sends}) returns ({gets})"
    yield from _fields(file.message_type)
    for table, columns in tables.TABLES.items():
        for column, kind in (tables.STAMP | columns).items():
            yield f"column {table}.{column}: {kind.name}"
    yield f"summary {summary.NUMPY_FIELDS}"
    yield f"summary flags MEASURED={summary.MEASURED} HAS_CHECKSUM={summary.HAS_CHECKSUM}"


def _fields(messages, above=""):
    for message in messages:
        yield from _fields(message.nested_type, f"{above}{message.name}.")
        for f in message.field:
            kind = f.type_name or Field.Type.Name(f.type).removeprefix("TYPE_").lower()
            label = "repeated " * (f.label == Field.LABEL_REPEATED)
            if f.HasField("oneof_index"):
                group = message.oneof_decl[f.oneof_index].name
                label = "optional " if f.proto3_optional else f"oneof {group} "
            yield f"field {above}{message.name}.{f.name} = {f.number}: {label}{kind}"


def python():
    public = {f"{m.__name__}.{n}": getattr(m, n) for m in (adapters, agent) for n in m.__all__}
    public |= {f"Store.{name}": getattr(Store, name) for name in ("runs", "query", "load")}
    for name, value in public.items():
        if inspect.isclass(value):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
            continue
        parameters = inspect.signature(value).parameters.values()
        # A new parameter without a default changes this line.
        yield f"{name}({', '.join(p.name for p in parameters if p.default is p.empty)})"
        for place, p in enumerate(parameters):
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                yield f"{name} takes {p.name} in place {place}"
            if p.kind is not p.POSITIONAL_ONLY:
                yield f"{name} takes {p.replace(annotation=p.empty)}"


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
    for kind in ("ACTIONS", "TENSORS", "STEP_SOURCES", "CONDITIONS", "RESPONSES", "STATISTICS"):
        yield from (f"{kind.lower()}: {word}" for word in getattr(words, kind))
    yield from (f"health figures: {name}" for name in HEALTH_FIGURES)


def columns():
    for table, schema in SCHEMAS.items():
        yield from (f"{table}.{field.name}: {field.type}" for field in schema)


KINDS = {kind.__name__: kind for kind in (wire, python, command_line, config, columns)}


def promised(kind):
    return set((PROMISED / f"{kind}.txt").read_text().splitlines())


if __name__ == "__main__":
    for kind, current in KINDS.items():
        (path := PROMISED / f"{kind}.txt").touch()
        path.write_text("\n".join(sorted(promised(kind).union(current()))) + "\n")
