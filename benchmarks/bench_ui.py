"""The page's views on a store of 10 million rows, against a bare DuckDB scan of the same files."""

import tempfile
from contextlib import contextmanager

import duckdb

from benchmarks.measure import QUICK, compare
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Runs
from debug_agent.agent.ui.server import to_json
from debug_agent.agent.ui.views import VIEWS
from tests.agent.ui.stores import Made

SITES, RANKS, FILES = 250, 4, 40
STEPS = 200 if QUICK else 10_000

# One site overflows near the end, so that the verdict has something to find.
ROWS = f"""
    SELECT 'a' AS run, 0::BIGINT AS attempt, 'node' AS host, n // {SITES} % {RANKS} AS rank,
        n // {SITES * RANKS} AS step, n AS seq, to_timestamp(1.7e9 + step) AS time, 'c' AS config,
        'model.layers.' || n % {SITES} || '.mlp' AS site, 'output' AS tensor, '' AS path,
        'forward' AS phase, 0::BIGINT AS call,
        NULL::STRUCT(device TEXT, "offset" BIGINT[], global_shape BIGINT[], replica BIGINT)
        AS shard, 'float32' AS dtype, [8, 512]::BIGINT[] AS shape, 4096::BIGINT AS numel,
        (step >= {STEPS - 10} AND n % {SITES} >= 100)::BIGINT AS nan, 0::BIGINT AS inf,
        0::BIGINT AS zeros, -1 - random() AS min, 1 + random() AS max, random() - 0.5 AS mean,
        random() AS std, 64 * random() AS l2, NULL::TEXT AS checksum
    FROM range(?, ?) AS numbers(n)
"""
SCAN = """
    SELECT site, step // 50, max(max), min(min), max(nan), max(inf)
    FROM read_parquet(?) GROUP BY ALL
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        made, each = Made(directory), SITES * RANKS * STEPS // FILES
        files = [str(made.new_file("stats")) for _ in range(FILES)]
        for n, file in enumerate(files):
            rows = duckdb.sql(ROWS, params=[n * each, (n + 1) * each])
            rows.write_parquet(file, compression="zstd")
        store = made.open()
        known = Runs(store)

        @contextmanager
        def bare():
            yield lambda: duckdb.sql(SCAN, params=[files]).to_arrow_table()

        def view(name, runs=None, **query):
            @contextmanager
            def variant():
                yield lambda: to_json(VIEWS[name]((runs or Runs(store)).open("a"), Query(query)))

            return variant

        variants = {
            "one GROUP BY in bare DuckDB": bare,
            "verdict, first opened": view("verdict"),
            "heat map, first opened": view("heatmap"),
            "heat map, another statistic": view("heatmap", known, stat="std"),
            "heat map, zoomed to 200 steps": view("heatmap", known, steps="0-199"),
            "a site's curves": view("site", known, site="model.layers.7.mlp"),
        }
        assert known.open("a").outline
        compare(f"views of {each * FILES:,} rows", variants, rounds=5, calls=1, warm_up=None)


main()
