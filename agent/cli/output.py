"""Prints tables, JSON, CSV and errors, escaping terminal codes and spreadsheet formulas."""

import csv
import decimal
import io
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import TextIO

from debug_agent.agent.errors import AgentError
from debug_agent.agent.json_values import jsonable

BOLD, RED = "1", "31"

_FORMULA = re.compile(r"[\t\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escapes control characters, so that a stored name cannot send codes to the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    _write(plain(text))


def _write(text: str) -> None:
    if sys.stdout is None:
        raise AgentError("the standard output is closed; send it to /dev/null instead")
    encoding = sys.stdout.encoding
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Otherwise Python would flush the buffer again at exit, and report a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as after `| head`; exit code 1 means a finding
            sys.exit(128 + signal.SIGPIPE)
        raise AgentError(f"cannot write the output: {error.strerror}; send it elsewhere") from None


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _styled(text: str, style: str) -> str:
    wanted = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    return f"\x1b[{style}m{text}\x1b[0m" if wanted else text


def complain(text: str) -> None:
    print(f"debug-agent: {plain(text)}", file=sys.stderr, flush=True)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def set_up_logging(*, daemon: bool = False) -> None:
    handler = logging.StreamHandler()
    prefix = "%(asctime)s %(levelname)s" if daemon else "debug-agent:"
    handler.setFormatter(_Formatter(f"{prefix} %(message)s"))
    log = logging.getLogger("debug_agent")
    log.handlers = [handler]
    log.setLevel(logging.INFO if daemon else logging.WARNING)


def print_json(value: object, *, indent: int | None = None) -> None:
    _write(json.dumps(jsonable(value), indent=indent, allow_nan=False))


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:z.6g}"
    return "" if value is None else plain(str(value)).replace("\n", "\\n").replace("\t", " ")


def print_table(
    columns: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    header: bool = True,
    alarming: Container[int] = (),
) -> None:
    """A line for each row, however wide: a folded or shortened name cannot be searched for.

    The rows whose numbers are in `alarming` are red on a terminal.
    """
    from rich.cells import cell_len

    values = list(rows)
    lines = [[cell(value) for value in row] for row in (columns, *values)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [
        any(isinstance(row[i], int | float | decimal.Decimal) for row in values)
        for i in range(len(columns))
    ]

    def aligned(line: Sequence[str]) -> str:
        pads = [" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)]
        cells = zip(line, pads, numeric, strict=True)
        return "  ".join(pad + text if right else text + pad for text, pad, right in cells).rstrip()

    if header:
        _write(_styled(aligned(lines[0]), BOLD))
    if values:
        body = enumerate(map(aligned, lines[1:]))
        _write("\n".join(_styled(line, RED) if n in alarming else line for n, line in body))


def print_csv(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True
) -> None:
    buffer = io.StringIO()
    lines = (columns, *rows) if header else rows
    csv.writer(buffer, lineterminator="\n").writerows(map(_csv_field, row) for row in lines)
    if text := buffer.getvalue():
        _write(text.removesuffix("\n"))


def _csv_field(value: object) -> str:
    """Numbers keep every digit. Text that a spreadsheet would evaluate gets an apostrophe."""
    if isinstance(value, decimal.Decimal):
        return f"{value:f}"
    known = jsonable(value)
    if isinstance(value, int | float | None):
        return "" if value is None else str(known)
    text = plain(known if isinstance(known, str) else json.dumps(known, ensure_ascii=False))
    return f"'{text}" if _FORMULA.match(text) else text


def print_rows(
    columns: Sequence[str],
    rows: Sequence[Mapping[str, object]],
    as_json: bool,
    as_csv: bool = False,
) -> None:
    if as_json:
        print_json(rows)
    else:
        values = ([row[name] for name in columns] for row in rows)
        (print_csv if as_csv else print_table)(columns, values)
