"""How our Parquet files are written, and the index of commits that a compacted one carries."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.schemas import SCHEMAS

GROUP_ROWS = 1 << 16

Commits = Sequence[tuple[int, int]]
"""Each commit's number and how many rows it has, in the file's order."""

_COMMITS_KEY = b"debug_agent.commits"
_NEVER_REPEATED = {"seq", "time", "min", "max", "mean", "std", "l2", "checksum", "start_ns"}
_LEAVES = {
    "shape": ["shape.list.element"],
    "shard": [
        *("shard.device", "shard.offset.list.element"),
        *("shard.global_shape.list.element", "shard.replica"),
    ],
}


def write(path: Path, table: str, pieces: Iterable[pa.Table], commits: Commits = ()) -> int:
    """Returns the number of rows. It holds about one row group in memory at a time."""
    schema, rows = SCHEMAS[table], 0
    repeating = [name for name in schema.names if name not in _NEVER_REPEATED]
    leaves = [leaf for name in repeating for leaf in _LEAVES.get(name, [name])]
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=leaves) as writer:
        for group in _groups(pieces):
            writer.write_table(group)
            rows += len(group)
        if commits:
            writer.add_key_value_metadata({_COMMITS_KEY: json.dumps(commits)})
    return rows


def read(files: Files, path: str, table: str) -> Iterator[pa.Table]:
    with pq.ParquetFile(pa.BufferReader(files.read(path))) as file:
        for batch in file.iter_batches(GROUP_ROWS, use_threads=False):
            yield pa.Table.from_batches([batch]).cast(SCHEMAS[table])


def read_commits(files: Files, path: str) -> Commits:
    with files.open(path) as file:
        text = (pq.read_metadata(file).metadata or {}).get(_COMMITS_KEY, b"[]")
    try:
        return [(int(number), int(rows)) for number, rows in json.loads(text)]
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise OSError("its index of commits cannot be read") from None


def _groups(pieces: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, rows = [], 0
    for piece in pieces:
        held.append(piece)
        if (rows := rows + len(piece)) >= GROUP_ROWS:
            yield pa.concat_tables(held)
            held, rows = [], 0
    if rows:
        yield pa.concat_tables(held)
