"""Rows as they wait in the queue, and how they become a columnar batch."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.tables import STAMP, TABLES, Kind

Row = tuple[Any, ...]
"""The table's name, a Moment, seq and time, then the columns that `TABLES` lists for it."""


class Shard(NamedTuple):
    device: str
    offset: tuple[int, ...]
    global_shape: tuple[int, ...]
    replica: int


class Subject(NamedTuple):
    """Which tensor a row describes."""

    site: str
    tensor: str
    path: str
    phase: str
    dtype: str
    shape: tuple[int, ...]
    shard: Shard | None = None


MAX_KNOWN_SUBJECTS = 1 << 14

subject_of = lru_cache(MAX_KNOWN_SUBJECTS)(Subject)
"""For hot paths. Each new object that a waiting row holds brings the next full garbage collection
closer, and in a process that has imported a framework, one takes a tenth of a second."""


def utf8(text: str) -> str:
    """Protobuf refuses the lone surrogates by which Python holds undecodable file names."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def encode_subject(subject: Subject) -> wire.Subject:
    site, tensor, path, phase, dtype, shape, shard = subject
    return wire.Subject(
        site=utf8(site),
        tensor=tensor,
        path=utf8(path),
        phase=phase,
        dtype=dtype,
        shape=shape,
        shard=None if shard is None else wire.Shard(**shard._asdict()),
    )


@lru_cache(MAX_KNOWN_SUBJECTS)
def _as_column(subject: Subject) -> bytes:
    """Encoded columns that are joined and parsed give one column with the subjects of all."""
    return wire.Column(subjects=[encode_subject(subject)]).SerializeToString()


def encode_tables(rows: Sequence[Row]) -> list[wire.Table]:
    by_table: dict[str, list[Row]] = {}
    for row in rows:
        by_table.setdefault(row[0], []).append(row)
    return [_encode_table(name, members) for name, members in by_table.items()]


def _encode_table(name: str, rows: list[Row]) -> wire.Table:
    # Not `zip(*rows)`, whose iterator for each row would set off garbage collections.
    moments, seq, time, *rest = (list(map(itemgetter(i), rows)) for i in range(1, len(rows[0])))
    kinds = STAMP | TABLES[name]
    stamp = [[m.step for m in moments], seq, time, [m.config for m in moments]]
    columns = dict(zip(kinds, stamp + rest, strict=True))
    if "call" in columns and any(m.earlier_calls for m in moments):
        columns["call"] = [
            call + (m.earlier_calls or {}).get(subject.site, 0)
            for m, subject, call in zip(moments, columns["subject"], columns["call"], strict=True)
        ]
    encoded = [_encode_column(key, kinds[key], values) for key, values in columns.items()]
    return wire.Table(name=name, rows=len(rows), columns=encoded)


def _encode_column(name: str, kind: Kind, values: Sequence[Any]) -> wire.Column:
    column = wire.Column(name=name)
    if kind not in (Kind.SUMMARY, Kind.SUBJECT) and None in values:
        column.nulls.extend(row for row, value in enumerate(values) if value is None)
        values = [("" if kind is Kind.TEXT else 0) if value is None else value for value in values]
    if kind is Kind.SUMMARY:
        column.data = b"".join(values)
    elif kind in (Kind.INT, Kind.FLOAT):
        column.data = array("q" if kind is Kind.INT else "d", values).tobytes()
    else:
        distinct: dict[Any, int] = {}
        column.data = array("i", [distinct.setdefault(v, len(distinct)) for v in values]).tobytes()
        if kind is Kind.TEXT:
            column.texts.extend(map(utf8, distinct))
        else:
            column.MergeFromString(b"".join(map(_as_column, distinct)))
    return column
