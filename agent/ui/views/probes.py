"""The Probes view: each probe's and rule's counts, from the running agent or from the store."""

from debug_agent.agent.analysis.runs import last_counts
from debug_agent.agent.errors import AgentError
from debug_agent.agent.ui import configs
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import CachedRun, Json

_DROPPED = """
    SELECT cause AS "table", sum(count) AS count, list(DISTINCT rank ORDER BY rank) AS ranks,
        min(step) AS first, max(step) AS last, arg_max(message, time) AS message
    FROM events WHERE kind = 'dropped' GROUP BY cause ORDER BY cause
"""
_FIRINGS = "SELECT cause, count(*) AS count FROM events WHERE kind = 'rule' GROUP BY cause"
_LAST_CONFIG = "SELECT arg_max(config, time) AS config FROM events WHERE kind = 'config'"
_RECORDS = " UNION ALL ".join(
    f"SELECT '{table}' AS name, attempt, rank, step FROM {table}"
    for table in ("stats", "dumps", "spans", "notes")
)
_TABLES = f"""
    SELECT name AS "table", attempt, count(*) AS count, min(step) AS first, max(step) AS last,
        list(DISTINCT rank ORDER BY rank) AS ranks
    FROM ({_RECORDS}) GROUP BY name, attempt ORDER BY attempt, count DESC, name
"""


def probes(run: CachedRun, query: Query) -> Json:
    agent, trouble = None, None
    try:
        agent = run.runs.ask_agent(run.name)
    except AgentError as error:
        trouble = str(error)
    stored = None if agent and agent["ranks"] else run.once(_stored)
    return {"agent": agent, "trouble": trouble, "dropped": run.rows(_DROPPED), "stored": stored}


def _stored(run: CachedRun) -> Json:
    """The probes and rules of the run's last config, and how much the run has recorded."""
    config_hash = run.rows(_LAST_CONFIG)[0]["config"]
    config = configs.load(run.store, config_hash) or {}
    fired = {row["cause"]: row["count"] for row in run.rows(_FIRINGS)}
    probes = {name: configs.as_text(keys) for name, keys in config.get("probe", {}).items()}
    rules = {name: configs.as_text(keys) for name, keys in config.get("rule", {}).items()}
    return {
        "config": config_hash,
        "probes": [{"name": name, "settings": text} for name, text in probes.items()],
        "rules": [
            {"name": name, "settings": rules.get(name), "fired": fired.get(name, 0)}
            for name in [*rules, *sorted(fired.keys() - rules.keys())]
        ],
        "counts": last_counts(run.store, run.name),
        "tables": run.rows(_TABLES),
    }
