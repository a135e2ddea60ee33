"""Turns a batch from the wire into Arrow tables. Nothing in a batch is trusted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from debug_agent.agent.store.schemas import SCHEMAS, SHARD
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, NUMPY_FIELDS
from debug_agent.protos.tables import STAMP, TABLES, Kind

MAX_ROWS = 1 << 17
MAX_TEXT_BYTES = 64 << 20

_ITEMS: dict[Kind, np.dtype[Any]] = {
    Kind.INT: np.dtype("<i8"),
    Kind.FLOAT: np.dtype("<f8"),
    Kind.TEXT: np.dtype("<i4"),
    Kind.SUBJECT: np.dtype("<i4"),
    Kind.SUMMARY: np.dtype(NUMPY_FIELDS),
}


class BadMessage(ValueError):
    """A client broke the wire contract."""


def decode_batch(batch: wire.Batch, constants: Mapping[str, object]) -> dict[str, pa.Table]:
    """`constants` are the columns that are the same in every row, such as `run`."""
    tables = {}
    for table in batch.tables:
        if table.name in tables or table.rows > MAX_ROWS:
            raise BadMessage(f"the table {table.name} comes twice, or has over {MAX_ROWS} rows")
        if table.name in SCHEMAS and table.rows:
            tables[table.name] = _decode_table(table, constants)
    return tables


def _decode_table(table: wire.Table, constants: Mapping[str, object]) -> pa.Table:
    kinds, schema = STAMP | TABLES[table.name], SCHEMAS[table.name]
    arrays: dict[str, pa.Array] = {}
    for column in table.columns:
        if column.name in kinds:
            arrays |= _decode_column(column, kinds[column.name], table.rows)
    for field in schema:
        if field.name not in arrays:
            arrays[field.name] = pa.repeat(
                pa.scalar(constants.get(field.name), field.type), table.rows
            )
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def _decode_column(column: wire.Column, kind: Kind, rows: int) -> dict[str, pa.Array]:
    data = column.data
    if len(data) != rows * _ITEMS[kind].itemsize or max(column.nulls, default=0) >= rows:
        raise BadMessage(f"the column {column.name} does not have {rows} rows")
    values = np.frombuffer(data, _ITEMS[kind])
    if kind is Kind.SUMMARY:
        return _summaries(values)
    mask = None
    if column.nulls:
        mask = np.zeros(rows, bool)
        mask[list(column.nulls)] = True
    if column.name == "time":
        return {"time": pa.array(values // 1000, SCHEMAS["stats"].field("time").type, mask=mask)}
    if kind in (Kind.INT, Kind.FLOAT):
        return {column.name: pa.array(values, mask=mask)}
    if kind is Kind.TEXT:
        texts = list(column.texts)
        distinct, sizes = {column.name: pa.array(texts, pa.string())}, list(map(len, texts))
    else:
        distinct, sizes = _subjects(column.subjects), [s.ByteSize() for s in column.subjects]
    if values.min() < 0 or values.max() >= len(sizes):
        raise BadMessage(f"the column {column.name} refers to a value that it does not hold")
    if np.asarray(sizes)[values].sum() > MAX_TEXT_BYTES:
        raise BadMessage(f"the column {column.name} holds over {MAX_TEXT_BYTES} bytes of text")
    indices = pa.array(values, mask=mask)
    return {name: array.take(indices) for name, array in distinct.items()}


def _subjects(messages: Sequence[wire.Subject]) -> dict[str, pa.Array]:
    subjects = list(messages)
    arrays = {
        name: pa.array([getattr(subject, name) for subject in subjects], pa.string())
        for name in ("site", "tensor", "path", "phase", "dtype")
    }
    shapes = pa.array([subject.shape[:] for subject in subjects], pa.list_(pa.int64()))
    shards = [_shard(s.shard) if s.HasField("shard") else None for s in subjects]
    return arrays | {"shape": shapes, "shard": pa.array(shards, SHARD)}


def _shard(shard: wire.Shard) -> tuple[object, ...]:
    return shard.device, shard.offset[:], shard.global_shape[:], shard.replica


def _summaries(values: NDArray[Any]) -> dict[str, pa.Array]:
    unmeasured = (values["flags"] & MEASURED) == 0
    arrays = {"numel": pa.array(values["numel"])}
    for name in ("nan", "inf", "zeros"):
        arrays[name] = pa.array(values[name], mask=unmeasured)
    for name in ("min", "max", "mean", "std", "l2"):
        arrays[name] = pa.array(values[name], mask=np.isnan(values[name]))
    if (present := (values["flags"] & HAS_CHECKSUM) != 0).any():
        digits = np.frombuffer(values["checksum"].astype(">u4").tobytes().hex().encode(), "S8")
        arrays["checksum"] = pa.array(digits, mask=~present).cast(pa.string())
    return arrays
