"""An fx node's stack trace is whatever its tracer wrote."""

import json
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from debug_agent.adapters.torch.graphs.traces import MAX_FRAMES, Frame, parse_frames
from tests.fuzz import inputs
from tests.fuzz.effort import examples, in_time

pytestmark = in_time

KEYS = "frames", "items", "file", "filename", "line", "lineno", "name", "function", "code"
PIECES = 'File "', '", line ', 'File "a.py", line 3', ", in ", "\n", "  ", "9" * 9, "٣", "²", "["


@examples(400)
@given(inputs.joined(*PIECES, most=16) | inputs.json_values(*KEYS).map(json.dumps))
def test_any_text_gives_well_formed_frames(text):
    for frame in parse_frames(text):
        assert list(map(type, frame)) == [str, int, str, str]
        assert frame.file
        assert frame.line >= 0


names = inputs.joined("a", '"', ", line 3", " ", "é", "\\", most=4).filter(str.isprintable)
names = names.map(lambda name: f"<{name}>".replace('", line ', ""))


@examples(100)
@given(st.lists(st.builds(Frame, names, st.integers(1, 10**6), names, names), max_size=4))
def test_what_python_writes_is_read_back(frames):
    assert parse_frames("".join(traceback.format_list(map(tuple, dict.fromkeys(frames))))) == list(
        dict.fromkeys(frames)
    )


@pytest.mark.parametrize("piece", ["[", '{"frames":', 'File "', '", line 1', "9", "\n"])
def test_a_huge_trace_ends(piece):
    trace = piece * 2_000_000 + '\nFile "a.py", line 3, in f\n' * 1000
    assert [frame[:3] for frame in parse_frames(trace)] == [("a.py", 3, "f")] * MAX_FRAMES
    assert parse_frames(piece * 2_000_000) == []
