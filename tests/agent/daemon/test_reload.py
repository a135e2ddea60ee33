"""C6 and C7: however the file is saved, each edit is applied once."""

import re
from pathlib import Path

import pytest

from debug_agent.protos.runs import digest
from tests.harness import wait_for


def config(number):
    return f"[store]\n[probe.p]\nmatch = 'layer{number}'\n"


def by_rename(path, text):
    path.rename(path.with_suffix(".toml~"))  # as vim does: for a moment there is no file
    path.write_text(text)


def by_truncating(path, text):
    with path.open("w") as file:
        for line in text.splitlines(keepends=True):
            file.write(line)
            file.flush()


def by_symlink_swap(path, text):
    (version := path.with_name(f"..{digest(text)}")).mkdir()
    (version / path.name).write_text(text)
    path.with_name("..data_tmp").symlink_to(version.name)
    path.with_name("..data_tmp").replace(path.with_name("..data"))
    if not path.is_symlink():
        path.unlink()
        path.symlink_to(f"..data/{path.name}")


def applied(agent, text):
    wait_for(lambda: agent.status()["config_hash"] == digest(text), "the edit")


@pytest.mark.parametrize("save", [by_rename, by_truncating, by_symlink_swap])
def test_c6_each_edit_is_applied_once(agent, save):
    save(agent.config, config(0))
    agent.start()
    for number in (1, 2, 3):
        save(agent.config, config(number))
        applied(agent, config(number))
    assert agent.stop() == 0
    assert re.findall(r"loaded config (\w+)", agent.log()) == [digest(config(n)) for n in (1, 2, 3)]
    kept = {path.read_text() for path in Path(agent.url, "configs").iterdir()}
    assert kept == {config(n) for n in range(4)}


def test_a_bad_empty_or_missing_file_keeps_the_plan(agent):
    agent.start(config(0))
    for spoil, message in [
        (lambda: agent.config.write_text(""), "is empty"),
        (lambda: agent.write(config(1) + "evry = 2"), ":4: unknown key 'evry'"),
        (agent.config.unlink, "cannot read"),
        (lambda: agent.write("[store]\nurl = 'elsewhere'"), "url cannot change"),
    ]:
        spoil()
        wait_for(lambda: message in (agent.status()["config_error"] or ""), message)  # noqa: B023
        assert agent.status()["config_hash"] == digest(config(0))
    agent.write(config(0))
    wait_for(lambda: not agent.status()["config_error"])


def test_c7_an_edit_that_raises_no_event_is_still_applied(agent, tmp_path_factory):
    """A write through a hard link in another directory is as silent as one from an NFS client."""
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "link").hardlink_to(agent.config)
    agent.start()
    elsewhere.write_text(config(1))
    applied(agent, config(1))


def test_c7_the_inotify_limit_is_reached(agent):
    (site := agent.directory / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "from watchdog.observers.inotify import InotifyEmitter\n"
        "def refuse(self): raise OSError(24, 'inotify instance limit reached')\n"
        "InotifyEmitter.on_thread_start = refuse\n"
    )
    agent.env["PYTHONPATH"] = site
    agent.start().write(config(1))
    applied(agent, config(1))
    assert "no file events" in agent.log()
    assert agent.stop() == 0
