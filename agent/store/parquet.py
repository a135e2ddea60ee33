"""How our Parquet files are written, and the index of commits that a compacted one carries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent.store import checksums
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.schemas import ADDED_COLUMNS, SCHEMAS
from debug_agent.protos.summary import FIGURES

GROUP_ROWS = 1 << 16

Commits = Sequence[tuple[int, int]]
"""Each commit's number and how many rows it has, in the file's order."""

_COMMITS_KEY = b"debug_agent.commits"
_END_OF_FOOTER = slice(-(1 << 20), None)
"""The last MiB of a file. It contains the key-value metadata, after any text from the rows."""
_NEVER_REPEATED = {"seq", "time", *FIGURES, "checksum", "start_ns"}
_MAY_BE_NAN = {"number"}
"""Columns written without min/max statistics, which ignore NaN and so mislead other readers."""
_LEAVES = {
    **{name: [f"{name}.list.element"] for name in ("shape", "bins", "counts")},
    "shard": [
        *("shard.device", "shard.offset.list.element"),
        *("shard.global_shape.list.element", "shard.replica"),
    ],
}


def write(path: Path, table: str, pieces: Iterable[pa.Table], commits: Commits = ()) -> int:
    """Returns the number of rows. It holds about one row group in memory at a time."""
    schema, rows = SCHEMAS[table], 0
    with pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        use_dictionary=_leaves(schema, without=_NEVER_REPEATED),
        write_statistics=_leaves(schema, without=_MAY_BE_NAN),
        write_page_checksum=True,  # for other readers; ours checks the whole file
    ) as writer:
        for group in _groups(pieces):
            writer.write_table(group)
            rows += len(group)
        if commits:
            writer.add_key_value_metadata({_COMMITS_KEY: json.dumps(commits)})
        writer.add_key_value_metadata({checksums.KEY: checksums.BLANK})
    checksums.fill_in(path, checksums.of_file(path), _END_OF_FOOTER)
    return rows


def read(files: Files, path: str, table: str) -> Iterator[pa.Table]:
    """Raises ValueError for a damaged file, so that no wrong value gets a new checksum."""
    data = files.read(path)
    try:
        check(data)
        yield from decode(data, table)
    except ValueError as error:
        raise ValueError(f"{files.url}/{path} is damaged: {error}") from None


def check(data: bytes) -> bool:
    """False for a file with no checksum. Raises ValueError for a damaged one."""
    with _as_damage():
        stated = (pq.read_metadata(pa.BufferReader(data)).metadata or {}).get(
            checksums.KEY.encode()
        )
    return checksums.check(data, stated and stated.decode(), _END_OF_FOOTER)


def decode(data: bytes, table: str) -> Iterator[pa.Table]:
    """Raises ValueError for a file that does not hold the table's columns."""
    schema = SCHEMAS[table]
    with _as_damage(), pq.ParquetFile(pa.BufferReader(data)) as file:
        for batch in file.iter_batches(GROUP_ROWS, use_threads=False):
            batch.validate(full=True)
            rows = pa.Table.from_batches([batch])
            for name in set(ADDED_COLUMNS.get(table, ())).difference(rows.column_names):
                rows = rows.append_column(name, pa.nulls(len(rows)))
            yield rows.select(schema.names).cast(schema)


@contextmanager
def _as_damage() -> Iterator[None]:
    """Arrow has many errors for bytes that it cannot read. Here they become ValueError."""
    try:
        yield
    except (OSError, KeyError, pa.ArrowException) as error:
        raise ValueError(str(error)) from None


def read_commits(files: Files, path: str) -> Commits:
    with files.open(path) as file:
        text = (pq.read_metadata(file).metadata or {}).get(_COMMITS_KEY, b"[]")
    try:
        return [(int(number), int(rows)) for number, rows in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise OSError("its index of commits cannot be read") from None


def _leaves(schema: pa.Schema, without: set[str]) -> list[str]:
    """Parquet's names for the columns. A nested column has one for each of its fields."""
    names = (name for name in schema.names if name not in without)
    return [leaf for name in names for leaf in _LEAVES.get(name, [name])]


def _groups(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, rows = [], 0
    for piece in pieces:
        held.append(piece)
        if (rows := rows + len(piece)) >= GROUP_ROWS:
            yield pa.concat_tables(held)
            held, rows = [], 0
    if rows:
        yield pa.concat_tables(held)
