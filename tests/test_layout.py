"""Who may import whom, and the names under which the package loads."""

import ast
import re

import pytest

from tests.harness import ROOT


def imports_in(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("agent", r"debug_agent\.adapters|torch|jax|tvm"),
        ("adapters", r"debug_agent\.agent|pydantic|pyarrow|duckdb"),
        ("protos", r"debug_agent\.(agent|adapters|diagnosis)|pydantic|pyarrow|duckdb"),
        ("diagnosis", r"debug_agent\.(agent|adapters)|pydantic|pyarrow|duckdb"),
        ("adapters/core", r"(debug_agent\.adapters\.)?(torch|jax|tvm)"),
    ],
)
def test_imports(folder, forbidden):
    names = set(imports_in(folder))
    assert names
    assert [name for name in names if re.match(forbidden, name)] == []


def test_a_training_process_loads_no_code_that_reads_the_store(agent):
    source = "import sys, debug_agent.adapters.sdk; print(*sys.modules)"
    loaded = agent.python(source).stdout.split()
    assert "debug_agent.diagnosis.nonfinite.rule" in loaded
    reading = r"debug_agent\.diagnosis\.(run|.*search)|pydantic|pyarrow|duckdb"
    assert [name for name in loaded if re.match(reading, name)] == []


@pytest.mark.parametrize("inside_the_checkout", [False, True])
def test_plain_adapters_is_the_same_module(agent, inside_the_checkout):
    source = """
        import adapters, adapters.core.session
        import debug_agent.adapters.core.session
        assert adapters is debug_agent.adapters
        assert adapters.core.session.session is debug_agent.adapters.core.session.session
    """
    agent.python(source, env={"PYTHONPATH": ROOT if inside_the_checkout else None})


def test_the_alias_steps_aside_for_another_projects_adapters(agent):
    (theirs := agent.directory / "theirs/adapters").mkdir(parents=True)
    (theirs / "__init__.py").write_text("OWNER = 'them'")
    source = "import sys; sys.path.append('theirs'); import adapters; print(adapters.OWNER)"
    assert agent.python(source).stdout == "them\n"
