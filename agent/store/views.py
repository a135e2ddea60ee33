"""Shows a store's files to DuckDB as one view for each table."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import duckdb

from debug_agent.agent.store.files import Files
from debug_agent.agent.store.news import EVERY_ROW, News
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.shards import MERGED_STATS

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


def tables_in(sql: str) -> list[str]:
    """Those that a query may read; all, for one that names none, such as SHOW TABLES."""
    text = sql.lower()
    return [table for table in SCHEMAS if table in text] or list(SCHEMAS)


def connect(
    files: Files, paths: Mapping[str, Sequence[str]], news: News | None, *, merged: bool
) -> duckdb.DuckDBPyConnection:
    """An in-memory database: nothing is locked, and nothing is written beside the store."""
    connection = duckdb.connect(config=_CONFIG)
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if not files.is_local:
        connection.register_filesystem(files.fs)
    for table, members in paths.items():
        if scans := _scans(files, members, news):
            connection.execute(f"CREATE VIEW {table} AS {' UNION ALL '.join(scans)}")
        else:
            connection.from_arrow(SCHEMAS[table].empty_table()).create(table)
    if merged:
        connection.execute(f"CREATE VIEW merged_stats AS {MERGED_STATS}")
    return connection


def check_readable(data: bytes) -> None:
    """Raises ValueError for a Parquet file that DuckDB cannot read, as Arrow sometimes can."""
    # A copy, so that a store which fails just now is not taken for damage.
    with suppress(OSError), tempfile.NamedTemporaryFile() as copy:
        copy.write(data)
        copy.flush()
        try:
            with duckdb.connect(config=_CONFIG) as connection:
                connection.read_parquet(_escaped(copy.name)).to_arrow_table()
        except duckdb.OutOfMemoryException:
            return  # it may be ours, and a sound file must not be skipped
        except (duckdb.Error, OSError) as error:
            raise ValueError(str(error)) from None


def _scans(files: Files, paths: Sequence[str], news: News | None) -> list[str]:
    whole, scans = [], []
    for path in paths:
        rows = EVERY_ROW if news is None else news.rows(path)
        if rows == EVERY_ROW:
            whole.append(_literal(files, path))
        elif rows:
            scans.append(
                f"SELECT * EXCLUDE (file_row_number) FROM read_parquet({_literal(files, path)}, "
                "hive_partitioning = false, file_row_number = true) "
                f"WHERE file_row_number >= {rows.start} AND file_row_number < {rows.stop}"
            )
    if whole:
        scans.append(f"SELECT * FROM read_parquet([{', '.join(whole)}], hive_partitioning = false)")
    return scans


def _literal(files: Files, path: str) -> str:
    """A view takes no parameters."""
    return "'" + _escaped(f"{files.url}/{path}").replace("'", "''") + "'"


def _escaped(path: str) -> str:
    """DuckDB reads every path as a glob."""
    return re.sub(r"[*?\[]", r"[\g<0>]", path)
