"""Each probe's counts, from the running agent, and the losses that the store knows of."""

from debug_agent.agent.errors import AgentError
from debug_agent.agent.ui.query import Query
from debug_agent.agent.ui.runs import Json, Run

_DROPPED = """
    SELECT cause AS "table", sum(count) AS count, list(DISTINCT rank ORDER BY rank) AS ranks,
        min(step) AS first, max(step) AS last, arg_max(message, time) AS message
    FROM events WHERE kind = 'dropped' GROUP BY cause ORDER BY cause
"""


def health(run: Run, query: Query) -> Json:
    agent, trouble = None, None
    try:
        agent = run.runs.ask_agent(run.name)
    except AgentError as error:
        trouble = str(error)
    return {"agent": agent, "trouble": trouble, "dropped": run.rows(_DROPPED)}
