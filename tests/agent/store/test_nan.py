"""Parquet's minimum and maximum leave NaN out. No answer may rest on them."""

import math

import duckdb
import pyarrow as pa
import pytest

from debug_agent.agent.analysis.why import why
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.agent.store.writer import Delivery, RunWriter, StoreWriter
from tests.agent.ui.stores import Made

LOSSES = [1.0] * 5 + [math.nan] * 7


def in_files(directory, table, column, rows_in_a_file):
    """With statistics on every column, as version 0.1.0 wrote them."""
    made = Made(directory)
    rows = [{"step": step, "key": "loss", column: loss} for step, loss in enumerate(LOSSES)]
    for first in range(0, len(rows), rows_in_a_file):
        made.add(table, rows[first : first + rows_in_a_file])
    return made.open()


@pytest.mark.parametrize("rows_in_a_file", [1, 2, 12])
@pytest.mark.parametrize(("table", "column"), [("notes", "number"), ("stats", "mean")])
def test_queries_see_nan_however_rows_fall_into_files(tmp_path, table, column, rows_in_a_file):
    store = in_files(tmp_path, table, column, rows_in_a_file)
    for test in ("isnan({})", "NOT isfinite({})", "{} > 5", "{} <> 1", "{} = 'nan'::DOUBLE"):
        assert len(store.query(f"FROM {table} WHERE {test.format(column)}")) == 7, test
    assert math.isnan(store.query(f"SELECT max({column}) FROM {table}")[0][0].as_py())


@pytest.mark.parametrize("rows_in_a_file", [2, 12])
def test_why_finds_the_first_step_of_a_nan_loss(tmp_path, rows_in_a_file):
    fault = why(in_files(tmp_path, "notes", "number", rows_in_a_file)).fault
    assert (fault["kind"], fault["step"]) == ("nan", 5)


def test_another_parquet_reader_sees_nan_with_no_option(tmp_path):
    notes = pa.Table.from_pylist([{"number": loss} for loss in LOSSES], SCHEMAS["notes"])
    writer = RunWriter(StoreWriter(str(tmp_path), "node"), "r")
    writer.store([Delivery("s", 1, {"notes": notes})], 1 << 30)
    sql = f"SELECT count(*) FROM '{tmp_path}/runs/*/notes/*.parquet' WHERE isnan(number)"
    assert duckdb.sql(sql).fetchall() == [(7,)]
