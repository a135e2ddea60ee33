"""A trend is read a window of steps at a time, which changes nothing in it."""

import math

import pytest

from debug_agent.agent.analysis import series
from debug_agent.agent.store.reader import Store
from tests.agent.ui.stores import Made, measured


@pytest.mark.parametrize(
    ("stat", "values", "lowest", "highest"),
    [
        ("max", [4, math.nan, 12], 1, 12),
        ("min", [1, math.nan, 9], 1, 12),
        ("mean", [2.5, math.nan, 10.5], 1, 12),
        ("nan", [0, 1, 0], 0, 1),
    ],
)
def test_a_trend_over_several_windows(tmp_path, monkeypatch, stat, values, lowest, highest):
    made = Made(tmp_path)
    made.add("stats", [measured("x", n, [math.nan if n == 6 else n]) for n in range(1, 13)])
    made.add("stats", [measured("late", 12, [0])])
    pieces, query = [], Store.query

    def counting(store, sql, *arguments, **options):
        table = query(store, sql, *arguments, **options)
        if "last_step" in table.column_names:
            pieces.append(table["last_step"].to_pylist())
        return table

    monkeypatch.setattr(series, "WINDOW_ROWS", 3)
    monkeypatch.setattr(Store, "query", counting)
    x, late = series.trends(made.open(), "a", ["x", "late"], "true", stat, 3)
    assert x["values"] == pytest.approx(values, nan_ok=True)
    assert [x[key] for key in ("first_step", "last_step")] == [1, 12]
    assert (x["lowest"], x["highest"]) == (lowest, highest)
    assert late["values"] == [None, None, 0]
    assert [max(steps) for steps in pieces] == [2, 5, 8, 11, 12]
