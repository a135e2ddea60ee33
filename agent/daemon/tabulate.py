"""Builds one Arrow table from many small batches, since Arrow's overhead is per call."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from debug_agent.agent.daemon.decode import KINDS, DecodedColumn, Rows
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.histogram import BIN_OF_CELL, counts_by_value, unpack_cells
from debug_agent.protos.summary import COUNTS, FIGURES, HAS_CHECKSUM, MEASURED, NUMPY_FIELDS
from debug_agent.protos.tables import Kind

MAX_CACHED_BYTES = 256

_SUBJECT_COLUMNS = ("site", "tensor", "path", "phase", "dtype", "shape", "shard")
_SUBJECT = pa.struct([SCHEMAS["stats"].field(name) for name in _SUBJECT_COLUMNS])


def tabulate(members: Sequence[Rows], constants: Mapping[str, Sequence[object]]) -> pa.Table:
    """`constants` are the columns, such as `rank`, that have one value for each member."""
    name, counts = members[0].name, [rows.count for rows in members]
    schema = SCHEMAS[name]
    arrays: dict[str, pa.Array] = {}
    for column, kind in KINDS[name].items():
        arrays |= _column(column, kind, [rows.columns[column] for rows in members], counts)
    if "cells" in arrays:
        arrays |= _histograms(arrays["cells"], arrays["zeros"], arrays["dtype"])
    owners = pa.array(np.repeat(np.arange(len(members)), counts))
    for field in schema:
        if field.name in constants:
            arrays[field.name] = pa.array(constants[field.name], field.type).take(owners)
        elif field.name not in arrays:
            arrays[field.name] = pa.nulls(len(owners), field.type)
    return pa.Table.from_arrays([arrays[name] for name in schema.names], schema=schema)


def _column(
    name: str, kind: Kind, pieces: Sequence[DecodedColumn], counts: Sequence[int]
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
    if kind is Kind.CELLS:
        return {name: pa.array(distinct, pa.large_binary()).take(indices)}
    encoded = pa.array(distinct, pa.binary()).dictionary_encode()
    indices = encoded.indices.take(indices)
    # Short keys recur in every commit. The cache must not fill up with long ones.
    subjects = [
        (_decode_cached if len(data) <= MAX_CACHED_BYTES else _decode_subject)(data)
        for data in encoded.dictionary.to_pylist()
    ]
    fields = pa.array(subjects, _SUBJECT).flatten()
    return {f.name: array.take(indices) for f, array in zip(_SUBJECT, fields, strict=True)}


def _decode_subject(data: bytes) -> tuple[object, ...]:
    subject = wire.Subject.FromString(data)
    names = subject.site, subject.tensor, subject.path, subject.phase, subject.dtype
    return *names, subject.shape[:], _shard(subject.shard) if subject.HasField("shard") else None


_decode_cached = lru_cache(1 << 14)(_decode_subject)


def _shard(shard: wire.Shard) -> tuple[object, ...]:
    return shard.device, shard.offset[:], shard.global_shape[:], shard.replica


def _histograms(packed: pa.Array, zeros: pa.Array, dtypes: pa.Array) -> dict[str, pa.Array]:
    """The columns `bins` and `counts`. The zeros of floats are in no cell, but in the summary."""
    entries = packed.to_pylist()
    cells, counts = unpack_cells(b"".join(entries))
    rows = np.repeat(np.arange(len(entries)), [len(own) // 8 for own in entries])
    zero_counts = zeros.fill_null(0).to_numpy()
    are_floats = np.array([not counts_by_value(dtype) for dtype in dtypes.to_pylist()])
    with_zeros = np.flatnonzero(are_floats & (zero_counts > 0))
    rows, counts = np.append(rows, with_zeros), np.append(counts, zero_counts[with_zeros])
    bins = np.append(BIN_OF_CELL[cells], np.zeros(len(with_zeros)))
    order = np.lexsort((bins, rows))
    offsets = pa.array(np.searchsorted(rows[order], np.arange(len(entries) + 1)), pa.int32())
    columns = {"bins": bins[order], "counts": counts[order]}
    return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}


def _summaries(values: NDArray[Any], absent: NDArray[Any] | None) -> dict[str, pa.Array]:
    unmeasured = (values["flags"] & MEASURED) == 0
    arrays = {"numel": pa.array(values["numel"], mask=absent)}
    for name in COUNTS:
        arrays[name] = pa.array(values[name], mask=unmeasured)
    for name in FIGURES:
        figures = np.ascontiguousarray(values[name])
        arrays[name] = pa.array(figures, mask=np.isnan(figures) | unmeasured)
    if (present := (values["flags"] & HAS_CHECKSUM) != 0).any():
        digits = np.frombuffer(values["checksum"].astype(">u4").tobytes().hex().encode(), "S8")
        arrays["checksum"] = pa.array(digits, mask=~present).cast(pa.string())
    return arrays
