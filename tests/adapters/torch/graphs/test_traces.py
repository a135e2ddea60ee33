import json
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from debug_agent.adapters.torch.graphs.traces import MAX_FRAMES, Frame, parse_frames

FRAMES = [Frame("/a/train.py", 3, "main", "y = f(x)"), Frame('/b/o"d, line 1.py', 70, "f", "x + 1")]


def test_what_pythons_traceback_module_writes():
    stack = traceback.extract_stack()
    expected = [Frame(f.filename, f.lineno, f.name, f.line or "") for f in stack]
    assert parse_frames("".join(stack.format())) == expected


@pytest.mark.parametrize(
    "text",
    [
        "".join(traceback.format_list(FRAMES)),
        "Traceback (most recent call last):\n"
        + "".join(f"{entry}    ^^^^^\n" for entry in traceback.format_list(FRAMES)),
        json.dumps(FRAMES),
        json.dumps([frame._asdict() for frame in FRAMES]),
        json.dumps([{"filename": f, "lineno": n, "name": g, "line": c} for f, n, g, c in FRAMES]),
        json.dumps({"frames": FRAMES}),
    ],
)
def test_each_format(text):
    assert parse_frames(text) == FRAMES


def test_a_frame_without_its_code():
    text = 'File "a.py", line 1, in f\nFile "b.py", line 2, in g'
    assert parse_frames(text) == [Frame("a.py", 1, "f", ""), Frame("b.py", 2, "g", "")]


@pytest.mark.parametrize(
    "text",
    [
        None,
        7,
        "",
        "[" * 100_000,
        'File "' * 100_000,
        f'File "a.py", line {"9" * 5000}',
        f'[{{"filename": "a", "lineno": {"9" * 5000}}}]',
        '[null, 3, {"filename": 1, "lineno": 2}, {"filename": "a", "lineno": true}]',
        '{"frames": 3}',
    ],
    ids=lambda text: repr(text)[:20],
)
def test_what_is_no_trace_gives_no_frames(text):
    assert parse_frames(text) == []


def test_of_too_many_frames_the_innermost_are_kept():
    frames = parse_frames("".join(f'File "a.py", line {n}, in f\n' for n in range(50_000)))
    assert [frame.line for frame in frames] == list(range(50_000 - MAX_FRAMES, 50_000))


KEYS = st.sampled_from(["filename", "file", "lineno", "line", "name", "frames", "items"])
JSON = st.recursive(
    st.none() | st.integers() | st.text(), lambda v: st.lists(v) | st.dictionaries(KEYS, v)
)


@given(st.text() | JSON.map(json.dumps))
def test_any_text_gives_well_typed_frames(text):
    for frame in parse_frames(text):
        assert [type(field) for field in frame] == [str, int, str, str]
