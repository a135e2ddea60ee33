"""Sparklines, CSV, colour, progress, completion, and output that has nowhere to go."""

import csv
import io
import math
import os
import pty
import select
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest
import torch

from debug_agent import adapters
from debug_agent.agent.cli import progress
from debug_agent.agent.cli.sparklines import sparkline
from tests.harness import COMMAND, PATIENCE, ROOT

FORMULA = '=HYPERLINK("x","y")'


@pytest.fixture
def recorded(watch):
    watch('[probe.all]\nmatch = "**"')
    for step in range(8):
        adapters.inspect(torch.tensor([-step, 0.1]), "rising")
        adapters.inspect(torch.tensor([math.inf if step == 5 else 1.0]), FORMULA)
        if step % 2:
            adapters.inspect(torch.tensor([8.0 - step]), "rare")
        adapters.step()
    assert adapters.flush(PATIENCE)
    return watch


def test_a_sparkline_has_a_mark_for_every_kind_of_value():
    assert sparkline(range(8)) == "▁▂▃▄▅▆▇█"
    assert sparkline([-1.7e308, None, math.nan, math.inf, 1.7e308]) == "▁ !!█"
    assert sparkline([0.0, 0.0]) == "▁▁"


def test_show_ends_each_row_with_its_recent_past(recorded, cli):
    lines = cli("show", "rising", "--steps", "2-").stdout.splitlines()
    assert lines[0].endswith("absmax")
    assert [line.split()[-1] for line in lines[1:3]] == ["▁", "▁█"]
    assert lines[-1].endswith("▁▂▄▅▇█")


def test_show_trend_gives_a_line_for_each_tensor(recorded, cli):
    lines = cli("show", "--trend", "min").stdout.splitlines()
    start = lines[0].rindex("min")
    assert [line[start:] for line in lines[1:]] == ["█▇▆▅▄▃▂▁", "▁▁▁▁▁!▁▁", " █ ▆ ▃ ▁"]
    (row,) = cli.json("show", "rare", "--trend", "mean")
    assert [row[key] for key in ("first_step", "last_step", "lowest", "highest", "last")] == [
        1,
        7,
        1,
        7,
        1,
    ]
    assert cli.json("show", FORMULA, "--trend", "inf")[0]["values"] == [0, 0, 0, 0, 0, 1, 0, 0]
    assert "those steps" in cli("show", "--trend", "max", "--steps", "99").stderr


def test_a_trend_keeps_one_spike_among_many_steps_and_calls(watch, cli):
    watch('[probe.all]\nmatch = "**"')
    for step in range(200):
        for call in range(2):
            adapters.inspect(torch.tensor([9.0 if (step, call) == (102, 1) else 1.0]), "x")
        adapters.step()
    assert adapters.flush(PATIENCE)
    (row,) = cli.json("show", "--trend", "absmax")
    assert row["values"] == [1] * 20 + [9] + [1] * 19


def test_sparklines_are_ascii_where_blocks_cannot_be_printed(recorded):
    arguments = ("show", "rising", "--trend", "min")
    printed = recorded.agent.cli(*arguments, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert printed.rstrip().endswith("#*+=-:._")


def table(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_csv_keeps_numbers_and_disarms_formulas(recorded, cli):
    rising, formula, _ = table(cli("show", "--steps", "5", "--csv"))
    assert (float(rising["min"]), float(rising["max"])) == (-5, torch.tensor(0.1).item())
    assert (formula["site"], formula["min"], formula["inf"]) == (f"'{FORMULA}", "", "1")
    assert table(cli("sites", "--csv"))[1]["site"] == f"'{FORMULA}"
    texts = ["+1", "-1", "@A1", "  =1", "\t1", "\n=1", "\uff1d1"]
    sql = f"""SELECT unnest([{", ".join(f"'{text}'" for text in texts)}]) AS "=h", -1 AS n"""
    assert table(cli("query", sql, "--csv")) == [{"'=h": f"'{text}", "n": "-1"} for text in texts]
    assert "choose one" in cli("sites", "--csv", "--json", code=2).stderr


def test_following_as_csv_prints_one_header(recorded):
    child = recorded.agent.spawn([COMMAND, "show", "rare", "-f", "--csv"], stdout=subprocess.PIPE)
    rows = csv.DictReader(child.stdout)
    assert [next(rows)["step"] for _ in range(4)] == ["1", "3", "5", "7"]
    adapters.inspect(torch.ones(1), "rare")
    assert next(rows)["step"] == "8"
    child.terminate()


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("'infinity'::TIMESTAMP", "infinity"),
        ("['infinity'::DATE]", "[infinity]"),
        ("DATE '12345-01-01'", "12345-01-01"),
        ("'2020-01-01 00:00:00.123456789'::TIMESTAMP_NS", "2020-01-01 00:00:00.123456789"),
        ("INTERVAL 90 SECOND", "00:01:30"),
        (r"'\xFFa'::BLOB", r"\xFFa"),
        ("12345678901234567890123456789012345::HUGEINT", 12345678901234567890123456789012345),
        ("-1.50::DECIMAL(4, 2)", -1.5),
        ("{'a': ['nan'::DOUBLE]}", {"a": ["NaN"]}),
        ("MAP {1: 2}", [[1, 2]]),
        ("union_value(n := 2)", 2),
        ("'a'::ENUM('a', 'b')", "a"),
        ("NULL", None),
    ],
)
def test_query_prints_any_type(shared_agent, cli, expression, value):
    arguments = ("query", f"SELECT {expression} AS x", "--store", shared_agent.url)
    assert cli.json(*arguments) == [{"x": value}]
    assert cli(*arguments).stdout.split()[0] == "x"
    assert len(table(cli(*arguments, "--csv"))) == 1


def test_query_keeps_columns_that_share_a_name(shared_agent, cli):
    (row,) = cli.json("query", "SELECT 1 AS a_2, 2 AS a, 3 AS a", "--store", shared_agent.url)
    assert list(row.values()) == [1, 2, 3]


@pytest.mark.parametrize(
    "arguments",
    [
        ["query", ""],
        ["query", "SELECT '\udcff'"],
        ["query", "SELECT 1", "--run", "\udcff"],
        ["show", "--trend", "median"],
        ["show", "--trend", "max", "--follow"],
        ["show", "{"],
        ["sites", "--store", "x" * 5000],
        ["sites", "--store", "nonsense://x"],
        ["check", "x" * 5000],
    ],
    ids=lambda arguments: ascii(arguments)[:40],
)
def test_bad_input_gets_a_message(recorded, cli, arguments):
    assert cli(*arguments, code=2).stderr.startswith("debug-agent: ")


def test_a_huge_limit_is_no_limit(recorded, cli):
    assert len(cli.json("show", "--limit", 10**30)) == 20


def test_output_that_has_nowhere_to_go(agent):
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "w") as full:  # noqa: PTH123
        children = [
            agent.spawn([COMMAND, "init", "-o", "-"], stdout=out, stderr=subprocess.PIPE)
            for out in (writing, full)
        ]
    os.close(writing)
    piped, filled = ((child.communicate()[1], child.returncode) for child in children)
    assert piped == ("", 141)
    assert filled == (
        "debug-agent: cannot write the output: No space left on device; send it elsewhere\n",
        2,
    )


@pytest.fixture
def terminal(monkeypatch):
    """A terminal to write to, and a function that returns what has reached its screen."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, device = pty.openpty()

    def read(until):
        seen = b""
        while until.encode() not in seen:
            assert select.select([screen], [], [], PATIENCE)[0]
            seen += os.read(screen, 65536)
        return seen.decode(errors="replace")

    with os.fdopen(device, "w", encoding="utf-8") as stream:
        yield stream, read
    with suppress(OSError):
        os.close(screen)


@pytest.mark.parametrize("setting", [None, ("NO_COLOR", "1"), ("TERM", "dumb")])
def test_colour_is_for_terminals_that_want_it(recorded, cli, terminal, monkeypatch, setting):
    stream, read = terminal
    assert "\x1b" not in cli("show").stdout
    with monkeypatch.context() as patch:
        if setting:
            patch.setenv(*setting)
        patch.setattr(sys, "stdout", stream)
        cli("show", "--steps", "5")
        print("the end", flush=True)
    styles = [line[: line.find("m") + 1] * ("\x1b" in line) for line in read("the end").split("\n")]
    assert styles[:4] == (["", "", "", ""] if setting else ["\x1b[1m", "", "\x1b[31m", ""])


def test_progress_shows_on_a_terminal_and_is_erased(terminal, monkeypatch):
    stream, read = terminal
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with progress.progress("reading") as update:
            read("s] reading")
            update("rank 3\n")
            read("s] rank 3\\n")
        print("the end", file=stream, flush=True)
    assert read("the end").rstrip().endswith("\x1b[2Kthe end")


def test_completion_in_bash(recorded):
    script = """
        eval "$(_DEBUG_AGENT_COMPLETE=source_bash "$0")"
        function=$(complete -p debug-agent | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        try() {
            COMP_WORDS=(debug-agent "$@"); COMP_CWORD=$#; $function "$0"; echo "${COMPREPLY[*]}"
        }
        try sch; try init re; try show ""; try probe remove ""; try sites --run "$1"
        try show --store nowhere ""
    """
    result = recorded.agent.execute(["bash", "--norc", "-c", script, COMMAND, recorded.run[:12]])
    assert result.stdout.splitlines() == [
        "schema",
        "recompiles",
        "rare rising",
        "all",
        recorded.run,
        "",
    ]
    assert not result.stderr


def test_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").stdout == f"debug-agent {version}\n"
