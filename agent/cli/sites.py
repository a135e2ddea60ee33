from debug_agent.agent.analysis.filters import matching
from debug_agent.agent.cli.agents import find_store
from debug_agent.agent.cli.options import AsCsv, AsJson, RunName, SitePattern, StoreUrl, at_most_one
from debug_agent.agent.cli.output import complain, print_rows
from debug_agent.agent.config.nearest import nothing_matches

SQL = """
    SELECT site, arg_max(framework, time) AS framework, arg_max(type, time) AS type,
        arg_max(source, time) AS source
    FROM sites GROUP BY site ORDER BY min((attempt, rank, seq))
"""


def sites(
    pattern: SitePattern = None,
    store: StoreUrl = None,
    run: RunName = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """List what can be probed, with each site's type and source line."""
    at_most_one(json=as_json, csv=as_csv)
    opened = find_store(store, run)
    table = opened.query(SQL, run=opened.find_run(run))
    known = {row["site"]: row for row in table.to_pylist()}
    rows = [known[name] for name in matching(known, pattern)]
    if pattern is not None and not rows:
        complain(nothing_matches(pattern, known))
    print_rows(table.column_names, rows, as_json, as_csv)
