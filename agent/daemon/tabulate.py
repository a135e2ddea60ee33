"""Makes one Arrow table of many batches. Arrow's cost is by the call, and a batch is small."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from debug_agent.agent.daemon.decode import KINDS, Cells, Rows
from debug_agent.agent.store.schemas import SCHEMAS, SHARD
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.summary import HAS_CHECKSUM, MEASURED, NUMPY_FIELDS
from debug_agent.protos.tables import Kind


def tabulate(members: Sequence[Rows], constants: Mapping[str, Sequence[object]]) -> pa.Table:
    """`constants` are the columns, such as `rank`, that have one value for each member."""
    name, counts = members[0].name, [rows.count for rows in members]
    schema = SCHEMAS[name]
    arrays: dict[str, pa.Array] = {}
    for column, kind in KINDS[name].items():
        arrays |= _column(column, kind, [rows.columns[column] for rows in members], counts)
    owners = pa.array(np.repeat(np.arange(len(members)), counts))
    for field in schema:
        if field.name in constants:
            arrays[field.name] = pa.array(constants[field.name], field.type).take(owners)
        elif field.name not in arrays:
            arrays[field.name] = pa.nulls(len(owners), field.type)
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def _column(
    name: str, kind: Kind, pieces: Sequence[Cells], counts: Sequence[int]
) -> dict[str, pa.Array]:
    values, mask = np.concatenate([cells.values for cells in pieces]), None
    if any(cells.nulls for cells in pieces):
        mask = np.zeros(len(values), bool)
        for cells, start in zip(pieces, np.cumsum(counts) - counts, strict=True):
            mask[start:][cells.nulls] = True
    if kind is Kind.SUMMARY:
        return _summaries(values.view(NUMPY_FIELDS), mask)
    if name == "time":
        return {name: pa.array(values // 1000, SCHEMAS["stats"].field(name).type, mask=mask)}
    if kind in (Kind.INT, Kind.FLOAT):
        return {name: pa.array(values, mask=mask)}
    sizes = [len(cells.distinct) for cells in pieces]
    indices = pa.array(values + np.repeat(np.cumsum(sizes) - sizes, counts), mask=mask)
    distinct = list(chain.from_iterable(cells.distinct for cells in pieces))
    if kind is Kind.TEXT:
        return {name: pa.array(distinct, pa.string()).take(indices)}
    encoded = pa.array(distinct, pa.binary()).dictionary_encode()
    indices = encoded.indices.take(indices)
    subjects = [wire.Subject.FromString(data) for data in encoded.dictionary.to_pylist()]
    return {field: array.take(indices) for field, array in _subjects(subjects).items()}


def _subjects(subjects: Sequence[wire.Subject]) -> dict[str, pa.Array]:
    arrays = {
        name: pa.array([getattr(subject, name) for subject in subjects], pa.string())
        for name in ("site", "tensor", "path", "phase", "dtype")
    }
    shapes = pa.array([subject.shape[:] for subject in subjects], pa.list_(pa.int64()))
    shards = [_shard(s.shard) if s.HasField("shard") else None for s in subjects]
    return arrays | {"shape": shapes, "shard": pa.array(shards, SHARD)}


def _shard(shard: wire.Shard) -> tuple[object, ...]:
    return shard.device, shard.offset[:], shard.global_shape[:], shard.replica


def _summaries(values: NDArray[Any], absent: NDArray[Any] | None) -> dict[str, pa.Array]:
    unmeasured = (values["flags"] & MEASURED) == 0
    arrays = {"numel": pa.array(values["numel"], mask=absent)}
    for name in ("nan", "inf", "zeros"):
        arrays[name] = pa.array(values[name], mask=unmeasured)
    for name in ("min", "max", "mean", "std", "l2"):
        figures = np.ascontiguousarray(values[name])
        arrays[name] = pa.array(figures, mask=np.isnan(figures) | unmeasured)
    if (present := (values["flags"] & HAS_CHECKSUM) != 0).any():
        digits = np.frombuffer(values["checksum"].astype(">u4").tobytes().hex().encode(), "S8")
        arrays["checksum"] = pa.array(digits, mask=~present).cast(pa.string())
    return arrays
