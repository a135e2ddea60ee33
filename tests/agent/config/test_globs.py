from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from debug_agent.adapters.core.plan import Pattern
from debug_agent.agent.config import globs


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
