"""Any text is either refused with a message, or understood the same way when it is written back."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st

from debug_agent.adapters.core.model.plan import Plan
from debug_agent.agent.config import globs, loader, schema, units
from debug_agent.agent.config.plan import Planner
from debug_agent.agent.config.redaction import public_text
from debug_agent.agent.config.rules import Rule
from debug_agent.agent.errors import AgentError, ConfigError
from debug_agent.diagnosis.kinds import KINDS
from debug_agent.protos import wire_pb2 as wire
from debug_agent.protos.enums import ACTIONS, RESPONSES, STATISTICS, TENSORS
from debug_agent.protos.selectors import Pattern
from tests.fuzz import inputs
from tests.fuzz.effort import examples, in_time
from tests.harness import ROOT

pytestmark = in_time

PATH = Path("/nowhere/probes.toml")
EXAMPLE = (ROOT / "config.example.toml").read_bytes()


def parsed(parse, text):
    """None if it is refused in our own words, not in those of int() or of Decimal."""
    try:
        return parse(text)
    except ValueError as error:
        assert re.search(r"; (write|give|add|use)|must|at most|such as", str(error))
        return None


@pytest.mark.parametrize("translate", [globs.site_regex, globs.flat_regex, globs.op_regex])
@examples(150)
@given(inputs.globs)
def test_a_glob_gives_a_regex_that_ends_on_long_names(translate, glob):
    if (regex := parsed(translate, [glob])) is not None:
        for name in ("a" * 300, "a." * 150):
            assert Pattern.decode(regex).matches(name + "\U0010ffff") <= (
                "*" in glob or "\U0010ffff" in glob
            )


@examples(150)
@given(st.text(min_size=1, max_size=20) | inputs.globs.filter(bool))
def test_an_escaped_name_matches_itself_alone(name):
    pattern = Pattern.decode(globs.site_regex([re.sub(r"[*{}\\]", r"\\\g<0>", name)]))
    assert pattern.matches(name)
    assert not pattern.matches(name + "x")
    assert not pattern.matches(name[1:])


@pytest.mark.parametrize(
    ("texts", "parse", "write"),
    [
        (inputs.sizes, units.parse_size, units.format_size),
        (inputs.durations, units.parse_duration, units.format_duration),
        (inputs.ranges, units.parse_ranges, units.format_ranges),
        (inputs.sources, units.parse_source, str),
    ],
    ids=["size", "duration", "ranges", "source"],
)
@examples(300)
@given(st.data())
def test_a_value_is_refused_or_survives_being_written(texts, parse, write, data):
    if (value := parsed(parse, data.draw(texts))) is not None:
        assert parse(write(value)) == value


def check(text):
    try:
        loaded = loader.parse(PATH, text)
        message = Planner().plan(loaded)
    except ConfigError as error:
        assert str(PATH) in str(error)
        return
    plan = Plan.decode(wire.Plan.FromString(message.SerializeToString()))
    assert [probe.name for probe in plan.probes] == list(loaded.config.probe)
    assert isinstance(public_text(loaded), str)
    understood = None
    with suppress(AgentError):  # a place that cannot be a store
        understood = loaded.understood(), loaded.spool_directory
    if understood:
        again = loader.parse(PATH, tomlkit.dumps(understood[0]))
        assert again.understood() == understood[0]


words = st.sampled_from([*ACTIONS, *KINDS, *RESPONSES, *STATISTICS, *TENSORS, "p", "none"])
places = inputs.joined("~", "~x", "/", "..", "file://", "://", "[", "@", ":", "\0", "a", most=4)
texts = st.one_of(words, inputs.globs, inputs.sizes, inputs.durations, inputs.ranges, places)
scalars = st.one_of(
    texts.map(lambda text: text.encode(errors="replace").decode()),
    inputs.integers | st.just(2**64),
    st.floats(),
    st.booleans(),
    st.dates(),
)
values = st.one_of(
    scalars, st.lists(scalars, max_size=2), st.dictionaries(words, scalars, max_size=1)
)
SECTIONS = [
    *(
        ((name,), {}, field.annotation)
        for name, field in schema.Config.model_fields.items()
        if hasattr(field.annotation, "model_fields")
    ),
    (("probe", "p"), {"match": "**"}, schema.Probe),
    (("graph", "g"), {}, schema.Graph),
    (("rule", "r"), {"when": "threshold", "above": 1}, Rule),
    *((("rule", "r"), {"when": when}, Rule) for when in KINDS),
]


@examples(600)
@given(st.sampled_from(SECTIONS), st.data())
def test_any_value_under_any_key(section, data):
    names, document, model = section
    keys = st.sampled_from(list(model.model_fields))
    document = document | data.draw(st.dictionaries(keys, values, min_size=1, max_size=2))
    for name in reversed(names):
        document = {name: document}
    check(tomlkit.dumps(document))


@examples(60)
@given(inputs.damaged(re.sub(rb"(?m)^#.*\n", b"", EXAMPLE)))
def test_a_damaged_example(data):
    check(data.decode(errors="replace"))


@examples(200)
@given(inputs.joined(*"[]{}=.,#\"'\n", "probe", "[probe.p]\n", "match = ", '"""', "1", "\r\n"))
def test_any_text(text):
    check(text.encode(errors="replace").decode())


@pytest.mark.parametrize(
    "value",
    [
        "[" * 100_000,
        "{a=" * 100_000,
        "9" * 100_000,
        '"' + "{a,b}" * 200 + '"',
        '"' + "{" * 1000 + '"',
        '"{0..999999999999999999}"',
        '"' + "{,}" * 300 + '"',
        "[" + '"{0..4000}",' * 2000 + "]",
    ],
    ids=lambda value: value[:12],
)
def test_a_value_that_would_take_all_memory_is_refused(value):
    with pytest.raises(ConfigError):
        loader.parse(PATH, f"[probe.p]\nmatch = {value}")
