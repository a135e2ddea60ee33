import time

import numpy as np
import pytest

from debug_agent.agent.analysis.liveness import state_of
from debug_agent.agent.errors import AgentError
from debug_agent.agent.store import layout, roster
from debug_agent.agent.ui import patterns
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Runs
from debug_agent.agent.ui.views import VIEWS
from debug_agent.agent.ui.views.dumps import listing
from debug_agent.agent.ui.views.heatmap import heatmap
from debug_agent.protos import wire_pb2 as wire
from tests.agent.ui.stores import event, measured, ramp

POOLED = {
    "absmax": lambda pool: abs(pool).max(),
    "mean": lambda pool: max(pool.mean(1), key=abs),
    "std": lambda pool: pool.std(1).max(),
    "l2": lambda pool: np.linalg.norm(pool, axis=1).max(),
    "min": np.min,
    "max": np.max,
    "zeros": lambda pool: (pool == 0).mean(1).max(),
}


@pytest.fixture
def view(made):
    return lambda name, **query: VIEWS[name](Runs(made.open()).open("a"), Query(query))


def test_a_cell_is_the_extreme_of_its_steps_and_ranks(made, view):
    values = np.random.default_rng(0).normal(size=(2, 300, 2, 6)).round(1)  # site, step, rank
    rows = [measured("zy"[s], n, values[s, n, r], rank=r) for s, n, r in np.ndindex(2, 300, 2)]
    made.add("stats", rows)
    for stat, pool in POOLED.items():
        found = view("heatmap", stat=stat)
        assert (found["sites"], found["steps"]) == (["z", "y"], list(range(0, 300, 2)))
        expected = [[pool(p.reshape(-1, 6)) for p in np.split(site, 150)] for site in values]
        np.testing.assert_allclose(np.abs(found["values"]), np.abs(expected), atol=1e-12)
    found = view("heatmap", stat="mean", steps="10-12", ranks="1", match="y")
    assert (found["bucket"], found["steps"]) == (1, [10, 11, 12])
    np.testing.assert_allclose(found["values"], [values[1, 10:13, 1].mean(1)])


def test_nonfinite_and_missing_cells_are_told_apart(made, view):
    cases = [[1, 2], [1, np.inf], [np.nan, np.inf]]
    rows = [measured("x", 10 * n, values) for n, values in enumerate(cases)]
    made.add("stats", [*rows, measured("late", 20, [3])])
    found = view("heatmap")
    assert found["steps"] == [0, 10, 20]
    assert found["values"] == [[2, 1, None], [None, None, 3]]
    assert found["flags"] == [[0, 1, 2], [0, 0, 0]]
    assert view("heatmap", stat="nonfinite")["values"][0] == [0, 0.5, 1]


def test_a_site_probed_later_takes_its_place_in_the_order_of_execution(made, view):
    steps = {0: ["gone", "z", "x"], 1: ["z", "y", "x"]}
    made.add("stats", [measured(site, n, [1]) for n, sites in steps.items() for site in sites])
    assert view("heatmap")["sites"] == ["gone", "z", "y", "x"]


def test_of_too_many_sites_and_ranks_the_first_to_go_wrong_stay(made, view):
    made.add("stats", [measured(f"s{n}", 0, [np.nan if n == 37 else 1]) for n in range(50)])
    made.add("stats", [measured("s0", 1, [np.nan if r == 19 else r], rank=r) for r in range(20)])
    found = heatmap(Runs(made.open()).open("a"), Query(), most=4)
    assert (found["sites"], found["matched"]) == (["s0", "s1", "s25", "s37"], 50)
    found = view("site", site="s0")
    assert ([line["rank"] for line in found["lines"]], found["total"]) == ([*range(7), 19], 20)


def test_curves_are_by_rank_attempt_and_path(made, view):
    rows = [measured("x", n, [n + 10 * r], rank=r, path="a") for n in range(3) for r in range(2)]
    made.add("stats", [*rows, measured("x", 2, [-7], attempt=1, path="b")])
    found = view("site")
    lines = [(line["attempt"], line["rank"], line["steps"], line["max"]) for line in found["lines"]]
    assert lines == [
        (0, 0, [0, 1, 2], [0, 1, 2]),
        (0, 1, [0, 1, 2], [10, 11, 12]),
        (1, 0, [2], [-7]),
    ]
    assert found["paths"] == ["a", "b"]
    assert [line["absmax"] for line in view("site", path="b")["lines"]] == [[7]]


def test_shards_are_merged_unless_asked_for_apart(made, view):
    whole = np.array([3.0, 4, 0, 12])
    for rank, part in enumerate(np.split(whole, 2)):
        shard = {"device": "cpu", "offset": [2 * rank], "global_shape": [4], "replica": 0}
        made.add("stats", [measured("w", 0, part, rank=rank, shard=shard)])
    assert view("heatmap", stat="l2")["values"] == [[pytest.approx(13)]]
    assert [line["std"] for line in view("site")["lines"]] == [[pytest.approx(whole.std())]]
    assert [line["l2"] for line in view("site", shards="apart")["lines"]] == [[5], [12]]


def test_marks_are_edits_and_firings_once_for_all_ranks(made, view):
    made.add("stats", [measured("x", 0, [1])])
    for rank in range(2):
        edits = [event("config", "applied", f"edit {n}", step=n, rank=rank) for n in (0, 5)]
        made.add("events", [*edits, event("dropped", "stats", rank=rank)])
    made.add("events", [event("rule", "blowup", "NaN", step=3, rank=1, site="x")])
    marks = [(m["kind"], m["step"], m["ranks"], m["message"]) for m in view("heatmap")["marks"]]
    assert marks == [("rule", 3, [1], "NaN"), ("config", 5, [0, 1], "edit 5")]
    assert len(view("heatmap", steps="4-")["marks"]) == 1


def test_graphs_are_grouped_by_cause_and_innermost_line(made, view):
    rows = [
        event("compilation", "shape", frames="m.py:3 in f\nt.py:1", graph="g1", duration_ns=5),
        event("compilation", "shape", frames="m.py:3 in f\nt.py:2", graph="g2", count=4, step=9),
        event("compilation", "shape", frames="m.py:8 in f", rank=1),
        event("execution", "print", count=7),
    ]
    made.add("events", rows)
    columns = ("kind", "line", "count", "total", "graphs", "last", "duration_ns")
    assert [tuple(map(group.get, columns)) for group in view("graphs")["groups"]] == [
        ("compilation", "m.py:3 in f", 5, 6, 2, 9, 5),
        ("compilation", "m.py:8 in f", 1, 6, 0, 0, None),
        ("execution", "", 7, 7, 0, 0, None),
    ]


def test_notes_put_the_loss_first_and_flag_what_is_not_finite(made, view):
    made.add("notes", [{"key": "lr", "number": 0.1}, {"key": "who", "text": "me"}])
    made.add("notes", [{"key": "Loss", "number": v, "step": n} for n, v in enumerate([2, np.nan])])
    loss, rate = view("verdict")["note_ranges"]
    assert loss == {
        "key": "Loss",
        "attempt": 0,
        "steps": [0, 1],
        "lows": [2, None],
        "values": [2, None],
        "flags": [0, 2],
    }
    assert rate["key"] == "lr"


def test_a_lone_shard_of_a_dump_is_shown_as_such(made, view):
    shard = {"device": "cpu", "offset": [2], "global_shape": [4], "replica": 0}
    found = view("dumps", id=made.dump(np.array([5.0, 6]), shard=shard))
    assert found["slice"]["values"] == [[5, 6]]
    assert "Only the shard at [2]" in found["note"]


def test_names_stay_text_in_sql(made, view):
    name = "a'); DROP VIEW stats; -- $site {x} *"
    made.add("stats", [measured(name, 0, [1], path=name), measured("b", 0, [2])])
    made.dump(np.ones(1), site=name)
    assert view("heatmap", match="a*")["sites"] == [name]
    assert view("heatmap", tensor=name)["sites"] == []
    found = view("site", site=name, path=name)
    assert (found["lines"][0]["max"], found["dumps"][0]["site"]) == ([1], name)


@pytest.mark.parametrize(
    ("name", "query", "message"),
    [
        ("heatmap", {"stat": "max(1)"}, "choose from absmax"),
        ("heatmap", {"steps": "1 OR true"}, "bad steps"),
        ("heatmap", {"match": "{a"}, "bad pattern"),
        ("site", {"site": "y"}, "no statistics for the site 'y'"),
        ("dumps", {"id": "../x"}, "has no dump"),
    ],
)
def test_bad_parameters_are_explained(made, view, name, query, message):
    made.add("stats", [measured("x", 0, [1])])
    with pytest.raises(AgentError, match=message):
        view(name, **query)


def test_a_run_is_read_again_only_when_it_has_grown(made):
    made.add("stats", [measured("x", 0, [1])])
    runs = Runs(made.open())
    first = runs.open(None)
    assert runs.open("a") is first and first.outline[0].last == 0
    made.add("stats", [measured("x", 1, [1])])
    assert runs.open("a").outline[0].last == 1


def test_each_distinct_firing_of_a_step_has_its_own_mark(made, view, monkeypatch):
    made.add("events", [event("rule", "blowup", "NaN in early", rank=1, site="early")])
    made.add("events", [event("rule", "blowup", "1 NaN", rank=r, site="late") for r in (0, 2)])
    made.add("events", [event("rule", "blowup", "2 NaN", rank=3, site="late")])
    made.add("events", [event("rule", "blowup", "NaN in last", rank=4, site="last")])
    marks = [(mark["message"], mark["ranks"]) for mark in view("heatmap")["marks"]]
    assert marks == [("NaN in early", [1]), ("1 NaN", [0, 2]), ("2 NaN", [3]), ("NaN in last", [4])]
    monkeypatch.setattr("debug_agent.agent.ui.views.marks.MOST_MARKS", 3)
    marks = [(mark["site"], mark["total"]) for mark in view("heatmap")["marks"]]
    assert marks == [("early", 4), ("late", 4), ("last", 4)]


def test_the_verdicts_heat_map_has_the_blamed_site_among_many(made, view):
    made.add("stats", [measured(f"s{n}", 0, [1]) for n in range(200)])
    made.add("events", [event("rule", "r", site="s101", details='{"when": "spike"}')])
    assert "s101" in view("verdict")["heatmap"]["sites"]


def test_the_verdicts_heat_map_shows_a_tensor_that_the_blamed_site_has(made, view):
    made.add("stats", [measured("x", 0, [1]), measured("w", 0, [1], tensor="weight")])
    made.add("events", [event("rule", "r", site="w", details='{"when": "spike"}')])
    assert view("verdict")["heatmap"]["sites"] == ["w"]


def test_an_edit_says_what_it_changed(made, view):
    texts = {
        "one": '[probe.a]\nevery = 10\n[probe.b]\nmatch = "b"',
        "two": '[probe.a]\nevery = 1\ntensors = ["grad"]\n[rule.r]\nwhen = "nonfinite"',
    }
    for name, text in texts.items():
        made.put(layout.config_file(name), text.encode())
    hashes = enumerate([*texts, "absent"])
    made.add("events", [event("config", "applied", step=n, config=name) for n, name in hashes])
    edit, unknown = view("heatmap")["marks"]
    assert edit["changes"] == [
        "probe.a.every: 10 → 1",
        'added probe.a.tensors: ["grad"]',
        "removed probe.b",
        'added rule.r: when = "nonfinite"',
    ]
    assert unknown["changes"] is None


def test_dumps_with_a_nan_or_inf_come_first_with_their_counts(made, view, monkeypatch):
    for step, values in enumerate([[1.0], [np.inf, np.nan, np.nan], [-np.inf], [2.0]]):
        made.dump(np.array(values), step=step)
    made.add("stats", [measured("x", 2, [-np.inf])])

    def listed():
        return [(dump["step"], dump["nan"], dump["inf"]) for dump in view("dumps")["dumps"]]

    assert listed() == [(1, 2, 1), (2, 0, 1), (3, 0, 0), (0, 0, 0)]
    found = listing(Runs(made.open()).open("a"), Query(), most=2)
    assert ([dump["step"] for dump in found["dumps"]], found["unchecked"]) == ([2, 3], 2)
    monkeypatch.setattr("debug_agent.agent.ui.views.dumps.MOST_VALUES_COUNTED", 2)
    assert listed() == [(2, 0, 1), (3, 0, 0), (1, None, None), (0, 0, 0)]


@pytest.mark.parametrize(("measured_until", "last"), [(None, 9), (9, 9), (10, 10)])
def test_repeats_stored_at_exit_are_dated_to_a_step_that_ran(made, view, measured_until, last):
    tallies = [(1, 1), (5, 4), (10, 4)]
    made.add("events", [event("execution", "item", step=s, count=n) for s, n in tallies])
    if measured_until:
        made.add("stats", [measured("x", measured_until, [1])])
    (group,) = view("graphs")["groups"]
    assert (group["first"], group["last"], group["count"], group["repeats"]) == (1, last, 9, True)


def test_graphs_tell_apart_the_users_lines_that_call_one_library(made, view):
    library = "/env/lib/python3.11/site-packages/transformers/masks.py:9 in f\n(2 library frames)"
    stacks = [f"{library}\ntrain.py:1 in a", f"{library}\ntrain.py:2 in b", library]
    made.add("events", [event("graph_break", "item", frames=frames) for frames in stacks])
    lines = [group["user_line"] for group in view("graphs")["groups"]]
    assert lines == ["train.py:1 in a", "train.py:2 in b", None]


def test_keys_beyond_the_charts_are_named_and_can_be_chosen(made, view):
    made.add("notes", [{"key": f"k{n}", "number": n} for n in range(50)])
    assert view("verdict")["uncharted"] == ["k48", "k49"]
    assert view("verdict", note="k49")["note_ranges"][0]["key"] == "k49"


@pytest.mark.parametrize("pattern", ["h.*.mlp", "h.0", "transformer.h.*.mpl", "odd{x}"])
def test_every_pattern_that_is_offered_matches(pattern):
    names = ["odd{x}*", *(f"transformer.h.{n}.{part}" for n in (0, 1) for part in ("mlp", "ln_1"))]
    found = patterns.offers(names, Query({"match": pattern}))
    assert found["example"] == "transformer.h.*.mlp" and found["nearest"]
    assert all(Query({"match": other}).matching(names) for other in found["nearest"])


@pytest.mark.parametrize(
    ("connected", "age", "state"),
    [(True, 0, "live"), (None, 60, "live"), (False, 0, "ended"), (True, 7200, "lost")],
)
def test_a_runs_state_follows_its_agents_last_status(made, connected, age, state):
    ramp(made)
    assert state_of(made.open(), "a") == "ended"
    status = wire.Status(node="node", time=time.time() - age, dead_after=3600)
    if connected is not None:
        status.processes.add(connected=connected).report.identity.run = "a"
    made.put(*roster.entry(status))
    assert state_of(made.open(), "a") == state


def test_a_bad_slice_does_not_hide_the_dump(made, view):
    found = view("dumps", id=made.dump(np.array([5.0, 6])), index="7")
    assert "outside an axis" in found["bad_index"]
    assert found["slice"]["values"] == [[5, 6]]
