"""One stored run, as the searches see it. The agent supplies the store and the configs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from debug_agent.diagnosis.finding import Dump, Finding
from debug_agent.diagnosis.process import Process

T = TypeVar("T")

DUMPS = f"SELECT {', '.join(Dump._fields)} FROM dumps WHERE attempt = ? AND rank = ?"


class ListedSite(NamedTuple):
    """A row of the table `sites`."""

    site: str
    type: str
    source: str


class Watcher(NamedTuple):
    """A probe that stores statistics, or a `nonfinite` rule: a section that would show a NaN."""

    name: str
    is_rule: bool
    replays: bool
    has_budget: bool
    may_stop: bool
    """Whether it has a limit or an expiry."""
    tensors: Sequence[str]
    """The kinds of tensor that it reads from modules."""
    is_due: Callable[[int], bool]
    covers: Callable[[str, str], bool]
    """Given a site's name and type."""


class Run(ABC):
    scope: str
    """An SQL condition on `attempt` and `rank` that selects the processes to analyse."""

    @abstractmethod
    def rows(self, sql: str, *parameters: object) -> Iterator[tuple[Any, ...]]: ...

    @abstractmethod
    def parse(self, kind: type[T], details: str | None) -> T | None:
        """The record in a JSON column, or None if it lacks a field that has no default."""

    @abstractmethod
    def watchers(self, config: str, rank: int) -> list[Watcher]:
        """Those that the config with this hash has for the rank."""

    @cached_property
    @abstractmethod
    def reported(self) -> list[Finding]:
        """The faults and notices that rules have stored, in order."""

    @cached_property
    @abstractmethod
    def processes(self) -> list[Process]: ...

    @cached_property
    @abstractmethod
    def silent_hosts(self) -> list[str]:
        """The hosts whose agent's heartbeat stopped while a rank was attached."""

    @cached_property
    @abstractmethod
    def state(self) -> str:
        """Whether the run is "live", or else how it ended."""

    def records(self, kind: Callable[..., T], sql: str, *parameters: object) -> list[T]:
        """The query's columns are the arguments of `kind`, in order."""
        return [kind(*row) for row in self.rows(sql, *parameters)]

    def values(self, sql: str, *parameters: object) -> list[Any]:
        """The query's first column."""
        return [row[0] for row in self.rows(sql, *parameters)]

    @cached_property
    def sites(self) -> dict[str, ListedSite]:
        sql = """
            SELECT site, coalesce(arg_max(type, time), ''), coalesce(arg_max(source, time), '')
            FROM sites WHERE site IS NOT NULL GROUP BY site
        """
        return {listed.site: listed for listed in self.records(ListedSite, sql)}

    def source_of(self, site: str | None) -> str | None:
        return (self.sites[site].source or None) if site and site in self.sites else None

    def sources_around(self, site: str) -> list[str]:
        """The lines of the site and of those around it, innermost first, without the root's."""
        parts = re.split("[.:]", site)
        around = [".".join(parts[:n]) for n in range(len(parts) - 1, 0, -1)]
        return list(filter(None, map(self.source_of, [site, *around])))

    def config_at(self, attempt: int, rank: int, step: int, unknown: str = "") -> str:
        """The hash of the config in force in that step. `unknown` if the rank announced none."""
        sql = """
            SELECT step, config FROM events WHERE kind = 'config' AND attempt = ? AND rank = ?
            ORDER BY step DESC, seq DESC
        """
        changes = list(self.rows(sql, attempt, rank))
        in_force = (config for since, config in changes if since <= step)
        return next(in_force, "") if changes else unknown

    def dumps_near(self, found: Finding, *sites: str) -> list[Dump]:
        """The sites' dumps from the finding's step, or else the earliest that a rule took later."""
        sql = f"""
            {DUMPS} AND list_contains(?, site) AND (step = ? OR (step > ? AND rule IS NOT NULL))
            QUALIFY step = min(step) OVER () ORDER BY seq LIMIT 100
        """
        return self.records(Dump, sql, found.attempt, found.rank, sites, found.step, found.step)
