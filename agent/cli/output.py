"""Prints tables, JSON and errors. Names and messages are never read as markup or escape codes."""

import datetime
import decimal
import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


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


def jsonable(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        return {str(key): jsonable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(inner) for inner in value]
    if isinstance(value, decimal.Decimal):  # as DuckDB gives a sum of integers
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def print_json(value: object, *, indent: int | None = None) -> None:
    print(json.dumps(jsonable(value), indent=indent, allow_nan=False), flush=True)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else plain(str(value)).replace("\n", "\\n").replace("\t", " ")


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, header: bool = True
) -> None:
    """A line for each row, however wide: a folded or shortened name cannot be searched for."""
    from rich.cells import cell_len
    from rich.console import Console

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
        Console().out(aligned(lines[0]), style="bold", highlight=False)
    if values:
        say("\n".join(map(aligned, lines[1:])))


def print_rows(columns: Sequence[str], rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    if as_json:
        print_json(rows)
    else:
        print_table(columns, ([row[name] for name in columns] for row in rows))
