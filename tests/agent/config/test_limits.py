"""A config past a limit is refused before the costly work begins."""

import tomllib
from pathlib import Path

import pytest

from debug_agent.agent.config import braces, globs, loader
from debug_agent.agent.config.saving import rewrite
from debug_agent.agent.errors import ConfigError

PATH = Path("probes.toml")
DEEP = ".".join("a" * 1000)


def probes(count, keys, kind="probe"):
    return "".join(f"[{kind}.p{number}]\n{keys}\n" for number in range(count))


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"it got as far as {name}"))


@pytest.mark.parametrize(
    "line",
    [
        f"{DEEP} = 1",
        f"[{DEEP}]",
        f"[[{DEEP}]]",
        f"x = {{{DEEP} = 1}}",
        f"x = {{y = 1.5, {DEEP} = 1}}",
        " . ".join(['"a"', "'b'"] * 100) + " = 1",
        "x = " + "{a = " * 100,
    ],
    ids=lambda line: line[:14],
)
def test_a_deep_key_is_refused_before_it_is_parsed(monkeypatch, tmp_path, line):
    forbid(monkeypatch, tomllib, "loads")
    (path := tmp_path / PATH).write_text(f"[store]\n{line}\n")
    with pytest.raises(ConfigError, match=":2: this nests too deeply"):
        loader.load(path)
    with pytest.raises(ConfigError, match=":2: this nests too deeply"):
        rewrite(path, lambda text, _: text)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_and_brackets_in_strings_and_comments_do_not_count(quote):
    name = "a.[" * 20
    text = f"# {name}\n[probe.'{name}']\nmatch = [{quote}{name}{quote}, {quote}{name}{quote}]"
    assert loader.parse(PATH, text).config.probe[name].match == (name, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (probes(256, 'match = "{0..4095}"'), "too many names"),
        (probes(40, 'match = "**.a.*.b.*.{0..4095}"'), "too many names"),
        (probes(256, 'when = "stall"\nruns = "{0..4095}"', "rule"), "too many names"),
        (probes(257, 'match = "{0..99}"'), "there are 257 probes, and at most 256"),
        (probes(9, 'match = "{0..4095}"') + 'op = "{0..4096}"', ":19: probe.p8.op: its braces"),
        (probes(9, 'match = "{0..4095}"') + f'op = "{"a" * 1025}"', "1 to 1024 characters"),
    ],
    ids=range(6),
)
def test_too_many_names_are_refused_before_they_are_translated(monkeypatch, text, message):
    forbid(monkeypatch, braces, "expand")
    with pytest.raises(ConfigError, match=message):
        loader.parse(PATH, text)


def test_a_config_at_the_limits_loads():
    text = probes(256, 'match = "h.{0..9}"') + 'exclude = "h.{0..4095}"'
    assert len(loader.parse(PATH, text).config.probe) == 256


@pytest.mark.parametrize("pattern", ["h.{0..4095}", "**.layers.{0..99}.{attn,mlp}.*"])
def test_the_size_of_a_regular_expression_is_known_before_it_is_made(pattern):
    assert globs.regex_size([pattern], sites=True) == len(globs.site_regex([pattern])) + 1
