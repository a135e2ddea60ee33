"""One run of a store, as the parts of `why` ask about it."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from debug_agent.agent.store.reader import Store

Row = dict[str, Any]


class Run:
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name

    def rows(self, sql: str, *parameters: object) -> list[Row]:
        return list(self.store.query(sql, parameters, run=self.name).to_pylist())

    @cached_property
    def sites(self) -> dict[str, Row]:
        sql = """
            SELECT site, arg_max(type, time) AS type, arg_max(source, time) AS source
            FROM sites WHERE site IS NOT NULL GROUP BY site
        """
        return {row["site"]: row for row in self.rows(sql)}

    @cached_property
    def firings(self) -> list[Row]:
        """Rules' events in order, with `details` parsed."""
        rows = self.rows("FROM events WHERE kind = 'rule' ORDER BY attempt, step, seq, rank")
        return [row | {"details": _object(row["details"])} for row in rows]

    def source_of(self, site: str | None) -> str | None:
        return self.sites.get(site or "", {}).get("source") or None

    def dumps_near(self, attempt: int, step: int, rank: int, sites: list[str]) -> list[Row]:
        """Those of that step, or else the first that a rule took afterwards."""
        sql = """
            SELECT id, step, site, tensor, path, file FROM dumps
            WHERE attempt = ? AND rank = ? AND list_contains(?, site)
                AND (step = ? OR (step > ? AND rule IS NOT NULL))
            QUALIFY step = min(step) OVER () ORDER BY seq LIMIT 100
        """
        return self.rows(sql, attempt, rank, sites, step, step)


def _object(text: str | None) -> Row:
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text or "{}"), dict):
            return parsed
    return {}
