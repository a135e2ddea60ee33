"""Adds the bytecode's locations to the text of the same program.

torch_xla prints locations only if XLA_HLO_DEBUG was set when the process first printed any, and
then in a form that MLIR cannot parse.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from debug_agent.adapters.torch_xla.export.bytecode import Operation

Origin = dict[str, Any]

_FUNCTION = re.compile(r'  func\.func (?:\w+ )?@("[^"]*"|[^\s(]+)')
_OP = re.compile(r'    (?:(%[\w.$-]+)[^=]* = )?"?([a-z]\w*(?:\.\w+)*)')
_UNPRINTABLE = re.compile(rb"[^ -~]")


class _Printed(NamedTuple):
    function: str
    result: str | None
    op: str
    last_line: int


def locate(text: str, module: Operation) -> tuple[str, dict[str, Origin]]:
    """The text with locations, and the origin of each op that has one, by `function/%result`."""
    lines = text.rstrip("\n").split("\n")
    operations = [operation for function in module.children for operation in function.children]
    printed = list(_printed(lines))
    if len(printed) != len(operations):
        raise ValueError(
            f"the program's text has {len(printed)} ops and its bytecode {len(operations)}; "
            "use torch_xla.stablehlo.exported_program_to_stablehlo, and please report this model"
        )
    has_locations, origins = lines[-1] != "}", {}
    for number, (op, operation) in enumerate(zip(printed, operations, strict=True)):
        label = next((name for name in operation.names if name.startswith('{"')), None)
        if label is not None:
            origin = json.loads(label)
            origins[f"{op.function}/{op.result or number}"] = {"op": op.op, **origin}
            if not has_locations:
                lines[op.last_line] += f" loc({_quoted(label)}{_position(origin)})"
    return "\n".join(lines) + "\n", origins


def _printed(lines: list[str]) -> Iterator[_Printed]:
    """The ops directly inside functions. An op's regions are indented further, or begin with }."""
    function, current = "", None
    for number, line in enumerate(lines):
        op = _OP.match(line)
        if current is not None and (op or line.startswith("  }")):
            yield _Printed(function, current[1], current[2], number - 1)
            current = None
        if op:
            current = op
        elif heading := _FUNCTION.match(line):
            function = heading[1]


def _position(origin: Origin) -> str:
    file, _, line = origin["source"].rpartition(":")
    return f"({_quoted(file)}:{line}:0)" if file else ""


def _quoted(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').encode(errors="backslashreplace")
    return '"' + _UNPRINTABLE.sub(lambda byte: b"\\%02X" % byte[0][0], escaped).decode() + '"'
