"""Whom `why` blames for a hang, in cases that need a GPU or many ranks."""

import json

from debug_agent.agent.analysis.why import why
from tests.agent.ui.stores import Made, event


def entered(number, op="all_reduce", inputs="Float[8]", done=False):
    return {"group": "0", "number": number, "op": op, "inputs": inputs, "done": done}


def stalled(directory, *ranks, silent=0):
    """Each rank is its innermost frame, and then its collectives."""
    made = Made(directory)
    rows = [event("config", "applied", rank=rank) for rank in range(len(ranks) + silent)]
    for rank, (frame, *collectives) in enumerate(ranks):
        details = json.dumps({"when": "stall", "collectives": collectives})
        rows.append(event("rule", "r", "no progress", rank=rank, frames=frame, details=details))
    made.add("events", rows)
    return why(made.open()).fault


def test_ranks_that_wait_in_item_are_innocent(tmp_path):
    innocent = "train.py:9 in log", entered(4, done=True), entered(5)
    fault = stalled(tmp_path, innocent, innocent, ("data.py:3 in load", entered(4, done=True)))
    assert (fault["rank"], fault["user_source"], fault["sure"]) == (2, "data.py:3", True)
    assert [place["ranks"] for place in fault["places"]] == [[2], [0, 1]]


def test_a_silent_rank_gets_no_other_ranks_stack(tmp_path):
    fault = stalled(tmp_path, ("train.py:9 in log", entered(5)), silent=1)
    assert [fault[key] for key in ("rank", "frames", "user_source", "sure")] == [1, [], None, False]


def test_the_rank_whose_sizes_differ_from_the_rest_is_named(tmp_path):
    ranks = [("t.py:1 in f", entered(5, inputs=f"Float[{size}]")) for size in (8, 7, 8)]
    fault = stalled(tmp_path, *ranks)
    assert (fault["rank"], fault["mismatch"]) == (1, True)


def test_sizes_may_differ_in_an_all_to_all(tmp_path):
    ranks = [("t.py:1 in f", entered(5, "all_to_all", f"Float[{size}]")) for size in (8, 7)]
    fault = stalled(tmp_path, *ranks)
    assert (fault["mismatch"], fault["sure"]) == (False, False)
