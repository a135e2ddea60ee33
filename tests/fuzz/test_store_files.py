"""A damaged file is named and skipped, and the rest of the store opens."""

import json
import shutil
import sys
from contextlib import contextmanager
from random import Random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from debug_agent.agent import open_store
from debug_agent.agent.analysis.why import why
from debug_agent.agent.cli import main
from debug_agent.agent.errors import StoreError
from tests.compatibility import make_store
from tests.fuzz import inputs
from tests.fuzz.effort import examples, in_time
from tests.harness import ROOT

pytestmark = in_time

COMMANDS = [
    ["show"],
    ["show", "--json"],
    ["sites"],
    ["why"],
    ["graph"],
    ["query", "FROM merged_stats"],
    ["query", "FROM events", "--json"],
    ["diff", "sample", "--step-a", "0", "--step-b", "17"],
    ["trace", "--output", "trace.json"],
    ["report", "--output", "report.html"],
    ["gc", "--dry-run", "--older-than", "1s"],
]
LEDGER_KEYS = "run", "updated", "commits", "attempts", "marks", "intents", "firings", "file"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A kept store, since a new one has random names in it."""
    return shutil.copytree(
        ROOT / "tests/compatibility/stores/0.1.0", tmp_path_factory.mktemp("s") / "s"
    )


def files(directory, pattern):
    return sorted(path for path in directory.glob(pattern) if path.is_file())


@contextmanager
def damaging(chance, paths, instead=None):
    path = chance.choice(paths)
    whole = path.read_bytes()
    path.write_bytes(instead or inputs.damage(whole, chance))
    try:
        yield path
    finally:
        path.write_bytes(whole)


def seqs(store, table):
    """Reads every column."""
    return sorted(row["seq"] for row in store.query(f"FROM {table}").to_pylist())


@examples(40)
@given(chance=inputs.chances)
def test_a_damaged_table_costs_its_own_rows_at_most(directory, caplog, chance):
    paths = files(directory, "runs/*/*/*.parquet")
    with damaging(chance, paths) as path:
        caplog.clear()
        store, table = open_store(directory), path.parent.name
        found = seqs(store, table)
        other = "notes" if table == "sites" else "sites"
        assert len(seqs(store, other)) == 2
    expected = seqs(open_store(directory), table)
    assert len(found) == len(expected) or path.name in caplog.text


@examples(8)
@given(chance=inputs.chances)
def test_why_answers_whichever_table_is_damaged(directory, chance):
    with damaging(chance, files(directory, "runs/*/*/*.parquet")):
        assert why(open_store(directory), "sample").run == "sample"


@examples(40)
@given(chance=inputs.chances)
def test_a_damaged_tensor_is_named_or_keeps_its_shape(directory, chance):
    store = open_store(directory)
    rows = {directory / row["file"]: row for row in store.query("FROM dumps").to_pylist()}
    with damaging(chance, sorted(rows)) as path:
        try:
            assert list(store.load(rows[path], whole=False).shape) == rows[path]["shape"]
        except StoreError as error:
            assert path.name in str(error)


@examples(60)
@given(chance=inputs.chances, value=st.none() | inputs.json_values("format"))
def test_a_damaged_marker_is_refused_with_a_remedy(directory, chance, value):
    with damaging(chance, files(directory, "*.json"), value and json.dumps(value).encode()):
        try:
            assert open_store(directory).runs() == ["sample"]
        except StoreError as error:
            assert "is damaged; write" in str(error) or "upgrade" in str(error)


@examples(60)
@given(
    chance=inputs.chances,
    key=st.none() | st.sampled_from(LEDGER_KEYS),
    value=inputs.json_values(*LEDGER_KEYS),
)
def test_a_damaged_ledger_stops_no_reader_or_writer(directory, tmp_path, chance, key, value):
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    shutil.copytree(directory, copy)
    (ledger,) = files(copy, "runs/*/nodes/*")
    change = {key: value}
    changed = json.dumps(json.loads(ledger.read_text()) | change).encode()
    with damaging(chance, [ledger], key and changed):
        store = open_store(copy)
        assert store.runs() == ["sample"]
        process = make_store.Process(str(copy))
        note = process.row("notes", 99, "later", 1.0, None)
        process.sequence = 1000
        process.commit(process.arrival([note]))
        assert store.query("SELECT count(*) FROM notes")[0].to_pylist() == [3]


@examples(15)
@given(chance=inputs.chances)
def test_the_quota_gets_past_a_damaged_file(directory, tmp_path, chance):
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    shutil.copytree(directory, copy)
    paths = files(copy, "runs/*/stats/*")
    path = chance.choice(paths)
    path.write_bytes(inputs.damage(path.read_bytes(), chance))
    process = make_store.Process(str(copy))
    process.sequence = 1000
    process.commit(process.arrival([process.stats(99, "body", make_store.output(0))]), max_bytes=1)
    assert open_store(copy).query("SELECT step FROM stats")[0].to_pylist() == [99]


@examples(15)
@given(chance=inputs.chances)
@example(chance=Random(632))  # Arrow reads the file, and DuckDB does not
def test_a_tail_gets_past_a_damaged_compacted_file(directory, chance):
    (compacted,) = files(directory, "runs/*/stats/*.to*")
    (first,) = set(files(directory, "runs/*/stats/*-00000000-*")) - {compacted}
    with damaging(chance, [compacted]):
        news = open_store(directory).newer_than({str(first.relative_to(directory))}, "sample")
        assert news.query("SELECT count(*) FROM stats WHERE step = 17")[0][0].as_py() >= 4


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
@examples(3)
@given(chance=inputs.chances)
def test_no_command_ends_in_a_traceback(directory, cli, monkeypatch, capsys, chance, command):
    monkeypatch.setattr(sys, "argv", ["debug-agent", *command, "--store", str(directory)])
    with damaging(chance, files(directory, "**/*")), pytest.raises(SystemExit) as ended:
        main()
    complaint = capsys.readouterr().err
    assert ended.value.code in (0, 1) or (complaint and "Usage:" not in complaint)
