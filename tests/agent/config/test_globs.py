from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from debug_agent.agent.config import globs
from debug_agent.agent.config.nearest import nothing_matches
from debug_agent.protos.selectors import Pattern


def matches(pattern, name, regex=globs.site_regex):
    return Pattern.decode(regex([pattern])).matches(name)


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("h.*.attn", ["h.0.attn"], ["h.attn", "h.0.1.attn", "h.0.attn.proj"]),
        ("**", ["<root>", "a", "a.b.c"], []),
        ("h.**", ["h", "h.0", "h.0.mlp"], ["head"]),
        ("**.mlp", ["mlp", "h.0.mlp"], ["h.0.xmlp"]),
        ("h.{0..2}.{attn, mlp}", ["h.0.attn", "h.2.mlp"], ["h.3.mlp", "h.10.mlp"]),
        ("l{08..10}", ["l08", "l10"], ["l8"]),
        ("{a.{b,c},d}", ["a.b", "a.c", "d"], ["a", "a.d"]),
        ("h.{0}.{mlp}", ["h.0.mlp"], ["h.{0}.{mlp}"]),
        ("h{,.{{0..1}}}", ["h", "h.1"], ["h.2"]),
        ("{,a}", ["", "a"], ["b"]),
        ("${a,b}, c", ["$a, c"], ["$a,c", "${a,b}, c"]),
        (r"{a\,b,\{}", ["a,b", "{"], ["a", "b"]),
        (r"a\*(b)+[0]?", ["a*(b)+[0]?"], ["ax(b)+[0]?", "a*bb0"]),
    ],
)
def test_site_patterns(pattern, yes, no):
    assert [name for name in yes + no if matches(pattern, name)] == yes


def test_dots_mean_nothing_in_runs_and_an_op_needs_no_namespace():
    assert matches("exp-*", "exp-0.1", globs.flat_regex)
    assert matches("mm", "aten.mm", globs.op_regex)
    assert not matches("mm", "aten.addmm", globs.op_regex)


def plainly_matches(pattern, name):
    if not pattern:
        return not name
    if pattern[0] == "**":
        return any(plainly_matches(pattern[1:], name[n:]) for n in range(len(name) + 1))
    return (
        bool(name) and fnmatchcase(name[0], pattern[0]) and plainly_matches(pattern[1:], name[1:])
    )


@given(
    st.lists(
        st.sampled_from(["**", "*", "a", "b", "a*", "*a", "*a*b*", "a*a"]), min_size=1, max_size=5
    ),
    st.lists(st.sampled_from(["a", "b", "ab", "aa", "bab"]), min_size=1, max_size=5),
)
def test_agrees_with_a_plain_recursive_matcher(pattern, name):
    assert matches(".".join(pattern), ".".join(name)) == plainly_matches(pattern, name)


def test_patterns_that_would_backtrack_for_ever_end():
    assert not matches("*a" * 200 + "b", "a" * 1000)
    assert not matches("**.a." * 150 + "b", "a." * 500 + "c")


OPS = ["block:aten.mm#0", "block:aten.mm#1", "block:aten.addmm#0", "block.mlp:aten.mm#0"]
SITES = ["<root>", "block", "block.mlp", *OPS]


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("block:*", OPS[:3]),
        ("block:**", OPS[:3]),
        (":*", OPS),
        ("**:*", OPS),
        ("block:mm", OPS[:2]),
        ("block:aten.mm#1", OPS[1:2]),
        ("block:aten.*", OPS[:3]),
        ("block.**:{mm#0,addmm}", [OPS[0], *OPS[2:]]),
        ("{<root>,*.mlp:*}", ["<root>", OPS[3]]),
        ("block", ["block", *OPS[:3]]),
    ],
)
def test_a_colon_chooses_ops(pattern, chosen):
    assert globs.select(SITES, pattern) == chosen


@pytest.mark.parametrize(
    ("pattern", "offer"),
    [
        ("h.*.mlp", "**.h.*.mlp"),
        ("mlp", "**.mlp"),
        ("transfomer.h.0.mlp", "transformer.h.0.mlp"),
        ("transformer.*.mlp", "transformer.**.mlp"),
        ("transfomer.h.*.MLP", "transformer.h.*.mlp"),
        ("transformer.h.7.mlp", "transformer.h.*.mlp"),
        ("module.transformer.h.*.mlp", "transformer.h.*.mlp"),
        ("h.{0,1}.mlp:gleu", "**.h.{0,1}.mlp:gelu"),
        ("**.mlp:conv", "**.mlp:*"),
    ],
)
def test_a_pattern_that_matches_nothing_is_offered_one_that_does(pattern, offer):
    names = ["transformer.h.0.mlp", "transformer.h.1.mlp", "transformer.h.0.mlp:aten.gelu#0"]
    assert not globs.select(names, pattern)
    assert f"nearest: {offer}" in nothing_matches(pattern, names)
    assert globs.select(names, offer)


def test_asking_for_ops_in_a_run_without_any_says_how_to_record_them():
    assert 'op = "*"' in nothing_matches("block:*", ["block"])
