import codecs
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import tomlkit
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from debug_agent.agent.config import loader, schema, text, units
from debug_agent.agent.config.plan import Planner
from debug_agent.agent.errors import ConfigError
from tests.harness import ROOT

EXAMPLE = ROOT / "config.example.toml"


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("bad").iterdir()), ids=lambda p: p.stem
)
def test_bad_config(path):
    """Each file's first line is part of the message that it must get."""
    with pytest.raises(ConfigError) as raised:
        loader.load(path)
    assert str(raised.value).startswith(str(path))
    assert path.read_text().splitlines()[0].removeprefix("# ") in str(raised.value)


def test_the_example_and_the_manual_have_every_key():
    example, manual = tomllib.loads(EXAMPLE.read_text()), (ROOT / "docs/config.md").read_text()
    for section, field in schema.Config.model_fields.items():
        named = get_args(field.annotation)
        model = named[1] if named else field.annotation
        assert issubclass(model, BaseModel)
        tables = example[section].values() if named else [example[section]]
        assert {key for table in tables for key in table} == set(model.model_fields)
        assert [key for key in model.model_fields if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    "source", [EXAMPLE.read_text(), "[compile]\narm = []\n[explain]\nprint_ranks = ''"]
)
def test_the_config_as_understood_means_the_same(source):
    loaded = loader.parse(EXAMPLE, source)
    again = loader.parse(EXAMPLE, tomlkit.dumps(loaded.understood()))
    assert again.store_url == loaded.store_url == str(ROOT / "runs")
    assert again.config.model_copy(update={"store": loaded.config.store}) == loaded.config


@pytest.mark.parametrize(
    "save",
    [
        lambda t: codecs.BOM_UTF8 + t.encode(),
        lambda t: t.replace("\n", "\r\n").encode(),
        lambda t: t.replace("\n", "\r").encode(),
        lambda t: t.encode("utf-16"),
        lambda t: codecs.BOM_UTF16_BE + t.encode("utf-16-be"),
    ],
)
def test_files_as_people_save_them(tmp_path, save):
    (path := tmp_path / "probes.toml").write_bytes(save(EXAMPLE.read_text()))
    assert loader.load(path).hash == loader.load(EXAMPLE).hash


def test_words_in_any_case():
    config = loader.parse(EXAMPLE, "[probe.p]\nmatch = 'a'\nactions = 'DUMP'\nranks = 'All'").config
    assert (config.probe["p"].actions, config.probe["p"].ranks) == (("dump",), ())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("[store]\n# é".encode("latin-1"), ":2: this is not UTF-8"),
        ("[store]".encode("utf-16-le"), "NUL bytes"),
        (b"#" * (text.MAX_BYTES + 1), "is over 256 KiB"),
        (b"a = " + b"[" * 5000, "nests too deeply"),
        (b"a = " + b"9" * 5000, "too long a number"),
    ],
    ids=range(5),
)
def test_unusable_files(tmp_path, data, message):
    (path := tmp_path / "probes.toml").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        loader.load(path)


@given(st.data())
def test_a_mangled_config_loads_or_gets_a_message(data):
    source = EXAMPLE.read_text()
    at = data.draw(st.integers(0, len(source)))
    inserted = data.draw(st.text("[]{}\"'=.,*-#\\\n 09a", max_size=4))
    mangled = source[:at] + inserted + source[at + data.draw(st.integers(0, 30)) :]
    try:
        loaded = loader.parse(EXAMPLE, mangled)
    except ConfigError as error:
        assert str(error).startswith(f"{EXAMPLE}:")
    else:
        assert Planner().plan(loaded).hash == loaded.hash


def test_expiry_runs_from_when_the_probe_was_last_changed():
    def expiry(source):
        return planner.plan(loader.parse(EXAMPLE, source)).probes[0].expires_at

    planner, probe = Planner(), "[probe.p]\nmatch = 'a'\nexpires = '1h'\n"
    first = expiry(probe)
    assert expiry(probe + "[store]") == first
    assert expiry(probe + "every = 2") > first


@pytest.mark.parametrize(
    ("parse", "written", "meant"),
    [
        (units.parse_size, "20GiB", 20 * 2**30),
        (units.parse_size, "1.5 mb", 1_500_000),
        (units.parse_size, 4096, 4096),
        (units.parse_duration, "1h30m", 5400),
        (units.parse_duration, "250ms", 0.25),
        (units.parse_share, "1%", 0.01),
        (units.parse_share, " 0.5 % ", 0.005),
        (units.parse_share, "100%", 1),
        (units.parse_ranges, "0, 2-3,100-", ((0, 0), (2, 3), (100, None))),
        (units.parse_ranges, [1, "4-5"], ((1, 1), (4, 5))),
        (units.parse_source, "./pkg/model.py:40-80", ("pkg/model.py", (40, 80))),
    ],
)
def test_units(parse, written, meant):
    assert parse(written) == meant
