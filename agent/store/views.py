"""Shows a store's files to DuckDB as one view for each table."""

import re
from collections.abc import Mapping, Sequence

import duckdb

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.shards import MERGED_STATS


def connect(files: Files, paths: Mapping[str, Sequence[str]]) -> duckdb.DuckDBPyConnection:
    """An in-memory database: nothing is locked, and nothing is written beside the store."""
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if not files.is_local:
        connection.register_filesystem(files.fs)
    for table, schema in SCHEMAS.items():
        if paths[table]:
            listed = ", ".join(_literal(files, path) for path in paths[table])
            scan = f"read_parquet([{listed}], hive_partitioning = false)"
            connection.execute(f"CREATE VIEW {table} AS SELECT * FROM {scan}")
        else:
            connection.from_arrow(schema.empty_table()).create(table)
    connection.execute(f"CREATE VIEW merged_stats AS {MERGED_STATS}")
    return connection


def _literal(files: Files, path: str) -> str:
    """DuckDB reads every path as a glob, and a view takes no parameters."""
    escaped = re.sub(r"[*?\[]", r"[\g<0>]", f"{files.url}/{path}")
    return "'" + escaped.replace("'", "''") + "'"
