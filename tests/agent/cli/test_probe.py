import codecs
import json
import os
import subprocess
import tomllib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from debug_agent import adapters
from debug_agent.agent.config.editing import with_probe
from debug_agent.agent.config.loader import load
from debug_agent.agent.config.saving import rewrite
from debug_agent.agent.errors import ConfigError
from debug_agent.protos import wire_pb2 as wire
from tests.agent.client import Client
from tests.harness import COMMAND, wait_for

COMMENTED = """\
# Café experiment
[store]
url   = 'runs'   # beside this file

[probe.old]
match = [
    "a",  # [probe.kept]
]
# every = 2

# About the next one.
[probe.kept]
match = "b"
"""
FILE = ("--config", "probes.toml")


@pytest.mark.parametrize(
    ("mark", "encoding", "end"),
    [
        (b"", "utf-8", "\n"),
        (b"", "utf-8", "\r"),
        (codecs.BOM_UTF8, "utf-8", "\r\n"),
        (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (codecs.BOM_UTF32_LE, "utf-32-le", "\n"),
    ],
)
def test_an_edit_changes_no_other_byte(cli, agent, mark, encoding, end):
    def encoded(text):
        return mark + text.replace("\n", end).encode(encoding)

    agent.config.write_bytes(encoded(COMMENTED))
    result = cli("probe", "add", "new", "--match", "h.*", "--actions", "stats,dump", *FILE)
    assert "no agent on this node" in result.stderr
    added = '\n[probe.new]\nmatch = "h.*"\nactions = ["stats", "dump"]\n'
    assert agent.config.read_bytes() == encoded(COMMENTED + added)
    cli("probe", "remove", "new", *FILE)
    assert agent.config.read_bytes() == encoded(COMMENTED)


def test_remove_and_replace_keep_the_comments_around(cli, agent):
    old = COMMENTED[COMMENTED.index("[probe.old]") : COMMENTED.index("# every")]
    agent.config.write_text(COMMENTED)
    cli("probe", "add", "old", "--type", "Linear", "--replace", *FILE)
    assert agent.config.read_text() == COMMENTED.replace(old, '[probe.old]\ntype = "Linear"\n')
    cli("probe", "remove", "old", *FILE)
    assert agent.config.read_text() == COMMENTED.replace(old, "")


@pytest.mark.parametrize(
    "text",
    [
        '# mine\n[probe.a]\nmatch = "x"',
        '# mine\nprobe.a.match = "x"\nprobe.a.every = 2\n',
        '# mine\n[probe]\na = { match = "x" }\n',
        '# mine\nprobe = { a = { match = "x" } }\n',
        '[ probe . "a" ]\nmatch = """\nx"""\n# mine',
    ],
)
def test_any_spelling_of_a_table_can_be_edited(cli, agent, text):
    agent.config.write_text(text)
    cli("probe", "add", "b", "--match", "y", *FILE)
    assert list(load(agent.config).config.probe) == ["a", "b"]
    cli("probe", "remove", "a", *FILE)
    assert list(load(agent.config).config.probe) == ["b"]
    cli("probe", "remove", "b", *FILE)
    assert not load(agent.config).config.probe
    assert "# mine" in agent.config.read_text().splitlines()


@given(st.text(), st.text())
def test_names_and_patterns_stay_text(name, pattern):
    wanted = tomllib.loads(COMMENTED)
    wanted["probe"][name] = {"match": pattern}
    assert tomllib.loads(with_probe(COMMENTED, name, {"match": pattern})) == wanted


def test_every_key_of_a_probe_has_a_flag(cli, agent):
    flags = """--match a --match b --exclude c --type T --op mm --source m.py:1-2 --actions call
        --tensors grad --ranks 0 --steps 5- --every 2 --budget 2% --runs r --limit 3 --expires 1m
        --max-bytes 1MB --callback f --disabled"""
    cli("probe", "add", "p", *flags.split(), *FILE)
    probe = load(agent.config).config.probe["p"]
    assert probe.model_fields_set == set(type(probe).model_fields)
    assert (probe.match, probe.expires, probe.enabled) == (("a", "b"), 60, False)


def test_links_and_permissions_survive_and_the_file_is_swapped_whole(cli, agent):
    (real := agent.directory / "elsewhere").mkdir()
    target = agent.config.rename(real / "real.toml")
    target.chmod(0o640)
    os.utime(target, (0, 0))
    agent.config.symlink_to(target)
    with target.open() as reader:
        cli("probe", "add", "p", "--match", "x", *FILE)
        assert "probe" not in reader.read()
    assert agent.config.is_symlink()
    assert "[probe.p]" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o640
    assert target.stat().st_mtime > 0
    assert list(real.iterdir()) == [target]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "p"], "it chooses no site"),
        (["add", "p", "--match", "{"], "never closed"),
        (["add", "p", "--match", "x", "--actions", "stat"], "did you mean 'stats'?"),
        (["add", "p", "--match", "\udcff"], "not valid UTF-8"),
        (["add", "p", *["--match", "x" * 1000] * 300], "over 256 KiB"),
        (["add", "old", "--match", "x"], "--replace"),
        (["remove", "olf"], "did you mean 'old'?"),
        (["remove", "kept"], "r enables a probe 'kept'"),
    ],
)
def test_a_bad_edit_is_not_saved(cli, agent, arguments, message):
    text = COMMENTED + '[rule.r]\nwhen = "stall"\nthen = ["enable"]\nenable = "kept"\n'
    agent.config.write_text(text)
    assert message in cli("probe", *arguments, *FILE, code=2).stderr
    assert agent.config.read_text() == text


def test_files_that_cannot_be_edited(cli, agent):
    assert "name the file with --config" in cli("probe", "remove", "p", code=2).stderr
    assert "cannot read" in cli("probe", "remove", "p", "-c", "missing.toml", code=2).stderr
    for text, message in (("", "is empty"), ("[store", "probes.toml:1"), ("probe = 1", "a table")):
        agent.config.write_text(text)
        assert message in cli("probe", "add", "p", "--match", "x", *FILE, code=2).stderr


def test_removing_a_broken_probe_repairs_the_file(cli, agent):
    agent.write('[probe.broken]\nmtach = "x"')
    cli("probe", "remove", "broken", *FILE)
    assert not load(agent.config).config.probe


def test_an_editors_save_in_the_meantime_is_not_overwritten(agent):
    def edit(text, _probes):
        agent.config.write_text(COMMENTED)
        return text

    with pytest.raises(ConfigError, match="changed meanwhile"):
        rewrite(agent.config, edit)
    assert agent.config.read_text() == COMMENTED
    assert [path.name for path in agent.directory.iterdir()] == ["probes.toml"]


def test_edits_at_the_same_time_are_all_kept(agent):
    commands = ([COMMAND, "probe", "add", name, "--match", "x", *FILE] for name in "abc")
    children = [agent.spawn(command) for command in commands]
    assert [child.wait() for child in children] == [0, 0, 0]
    assert sorted(load(agent.config).config.probe) == ["a", "b", "c"]


def test_it_returns_once_the_rank_has_applied_the_edit(watch):
    watch("", model := torch.nn.Linear(2, 2))

    def train_until_done(*arguments):
        command = [COMMAND, "probe", *arguments, "--wait", "150", "--json"]
        child = watch.agent.spawn(command, stdout=subprocess.PIPE)

        def step():
            model(torch.ones(2))
            adapters.step()
            return child.poll() is not None

        wait_for(step, "the command to end")
        (rank,) = json.load(child.stdout)["ranks"]
        assert (child.returncode, rank["run"], rank["state"]) == (0, watch.run, "applied")
        return rank["step"]

    first = train_until_done("add", "live", "--match", "<root>")
    end = train_until_done("remove", "live")
    assert [row["step"] for row in watch.stats()] == list(range(first, end))


def test_it_says_why_a_rank_has_not(watch, cli):
    watch("")
    adapters.step(7)
    watch.status()
    result = cli("probe", "add", "p", "--match", "x", "--wait", "3", code=1)
    assert "still in step 7" in result.stdout
    assert "the edit stands" in result.stderr


def test_a_rank_that_rejects_the_plan_or_leaves(agent):
    agent.start()
    identities = [wire.Identity(run="run", rank=rank) for rank in range(2)]
    with Client(agent, rank=0) as rejecting:
        with Client(agent, rank=1) as leaving:
            for client, identity in zip((rejecting, leaving), identities, strict=True):
                client.send(report=wire.Report(identity=identity))
            wait_for(lambda: len(agent.status()["ranks"]) == 2)
            command = [COMMAND, "probe", "add", "p", "--match", "x", "--wait", "150"]
            child = agent.spawn(command, stdout=subprocess.PIPE)
            saved = child.stdout.readline().split()[-1]
        report = wire.Report(identity=identities[0], rejected_plan=saved, rejected_because="old")
        rejecting.send(report=report)
        assert child.wait() == 1
    rows = [line.split()[:5] for line in child.stdout.readlines()[1:]]
    assert rows == [["run", "0", "rejected", "0", "old"], ["run", "1", "gone", "0", "the"]]


def test_an_agent_that_refuses_the_file_or_has_no_rank(cli, agent):
    agent.start()
    assert "no rank is attached" in cli("probe", "add", "p", "--match", "x").stderr
    agent.write('[store]\nurl = "moved"')
    wait_for(lambda: agent.status()["config_error"])
    result = cli("probe", "add", "p", "--match", "x", "--wait", "1", code=1)
    assert "url cannot change" in result.stdout


def test_an_address_with_no_agent_never_leads_to_another_runs_config(agent, cli, monkeypatch):
    agent.write('[probe.old]\nmatch = "a"')
    before = agent.config.read_text()
    command = [COMMAND, "run", "-c", agent.config, "--run", "other", "sh", "-c", "echo; read _"]
    other = agent.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    other.stdout.readline()
    for edit in (["add", "new", "--match", "b"], ["remove", "old"]):
        assert f"no agent is running at {agent.address}" in cli("probe", *edit, code=2).stderr
    assert agent.config.read_text() == before
    cli("probe", "add", "named", "--match", "b", "--run", "other", "--wait", 0)
    monkeypatch.delenv("DEBUG_AGENT_ADDRESS")
    cli("probe", "add", "lone", "--match", "b", "--wait", 0)
    assert list(load(agent.config).config.probe) == ["old", "named", "lone"]
    other.communicate("\n")


def test_a_big_endian_file_means_the_same_after_an_edit(cli, agent):
    agent.config.write_bytes(codecs.BOM_UTF16_BE + COMMENTED.encode("utf-16-be"))
    cli("probe", "add", "new", "--match", "é", *FILE)
    assert load(agent.config).text == COMMENTED + '\n[probe.new]\nmatch = "é"\n'


def test_a_probe_between_other_sections_is_edited_in_place():
    text = (
        '[probe.a]\nmatch = "x"\n\n[store]\n\n[probe.b]  # mine\nmatch = "y"\n\n# Last.\n[step]\n'
    )
    old = '[probe.b]  # mine\nmatch = "y"\n'
    assert with_probe(text, "b", {"every": 2}) == text.replace(old, "[probe.b]\nevery = 2\n")
    assert with_probe(text, "b", None) == text.replace(f"\n{old}", "")
