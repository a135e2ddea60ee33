"""Queries over one stored run, shared by the modules of `why`."""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from debug_agent.agent.config.loader import parse
from debug_agent.agent.config.schema import Config
from debug_agent.agent.errors import ConfigError
from debug_agent.agent.store.layout import config_file
from debug_agent.agent.store.reader import Store
from debug_agent.diagnosis.nonfinite.origin import ROOT
from debug_agent.protos.processes import user_line

Row = dict[str, Any]
T = TypeVar("T")


class RunReader:
    def __init__(self, store: Store, name: str, scope: str = "true") -> None:
        self.store = store
        self.name = name
        self.scope = scope
        """An SQL condition on `attempt` and `rank` that selects the processes to analyse."""
        self._configs: dict[str, Config | None] = {}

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
        return self._events("rule")

    @cached_property
    def notices(self) -> list[Row]:
        """Like `firings`, for what rules have found without firing."""
        return self._events("notice")

    def _events(self, kind: str) -> list[Row]:
        sql = f"FROM events WHERE kind = ? AND {self.scope} ORDER BY attempt, step, seq, rank"
        return [row | {"details": parsed(row["details"], dict)} for row in self.rows(sql, kind)]

    @cached_property
    def processes(self) -> list[Row]:
        """Each process's last row. Its `state` is "began" as long as no ending is known."""
        sql = f"""
            SELECT *, event AS state, max(memory_limit) OVER own AS limit_at_start FROM processes
            WHERE event != 'memory' AND time IS NOT NULL AND step IS NOT NULL AND {self.scope}
            WINDOW own AS (PARTITION BY attempt, rank)
            QUALIFY row_number() OVER (own ORDER BY seq DESC) = 1 ORDER BY attempt, rank
        """
        return self.rows(sql)

    @cached_property
    def counts(self) -> list[Row]:
        """Each probe's and rule's last row of the table `probes`, for each rank."""
        sql = f"""
            SELECT kind, name, rank, matched, fired, dropped, note FROM probes
            WHERE COLUMNS(['kind', 'name', 'fired', 'dropped']) IS NOT NULL AND {self.scope}
            QUALIFY row_number() OVER (
                PARTITION BY kind, name, rank ORDER BY attempt DESC, seq DESC
            ) = 1
            ORDER BY kind, name, rank
        """
        return self.rows(sql)

    def config(self, config_hash: str) -> Config | None:
        """None if the store has no usable copy."""
        if config_hash not in self._configs:
            self._configs[config_hash] = None
            if re.fullmatch("[0-9a-f]+", config_hash or ""):
                path = config_file(config_hash)
                with suppress(OSError, UnicodeDecodeError, ConfigError):
                    text = self.store.files.read(path).decode()
                    self._configs[config_hash] = parse(Path(path), text).config
        return self._configs[config_hash]

    def source_of(self, site: str | None) -> str | None:
        return self.sites.get(site or "", {}).get("source") or None

    def user_source_of(self, site: str | None) -> str | None:
        """The site's line, or that of the nearest site around it that the user's own code calls."""
        parts = re.split("[.:]", site or "")
        around = [".".join(parts[:n]) for n in range(len(parts) - 1, 0, -1)]
        return user_line(filter(None, map(self.source_of, [site, *around, ROOT] if site else [])))

    def dumps_near(self, attempt: int, step: int, rank: int, sites: list[str]) -> list[Row]:
        """The sites' dumps from `step`, or else the earliest that a rule took afterwards."""
        sql = """
            SELECT id, step, site, tensor, path, file FROM dumps
            WHERE attempt = ? AND rank = ? AND list_contains(?, site)
                AND (step = ? OR (step > ? AND rule IS NOT NULL))
            QUALIFY step = min(step) OVER () ORDER BY seq LIMIT 100
        """
        return self.rows(sql, attempt, rank, sites, step, step)


def parsed(text: str | None, kind: type[T]) -> T:
    """Parses a JSON column. Returns an empty `kind` if the column holds anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text or "null"), kind):
            return value
    return kind()
