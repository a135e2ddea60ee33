"""A store's runs as the views read them. What several views need is kept until the run grows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from debug_agent.agent.analysis.why import why
from debug_agent.agent.store import layout
from debug_agent.agent.store.reader import Parameters, Store
from debug_agent.agent.store.schemas import SCHEMAS
from debug_agent.protos.runs import digest
from debug_agent.protos.words import TENSORS

Json = dict[str, Any]

AskAgent = Callable[[str], Json | None]
"""What `status --json` says of a run, or None if no agent here writes to the store."""

_OUTLINE = """
    SELECT site, tensor, min(step) AS first, max(step) AS last,
        min(step) FILTER (nan + inf > 0) AS first_nonfinite, count(shard.replica) > 0 AS sharded,
        max(rank) AS last_rank, max(attempt) AS last_attempt
    FROM stats GROUP BY site, tensor ORDER BY min(rank), min(seq), site
"""


@dataclass(frozen=True)
class Series:
    """The extent of one site's statistics for one kind of tensor."""

    site: str
    tensor: str
    first: int
    last: int
    first_nonfinite: int | None
    sharded: bool
    last_rank: int
    last_attempt: int


class Run:
    def __init__(self, runs: "Runs", name: str, version: str) -> None:
        self.runs = runs
        self.store = runs.store
        self.name = name
        self.version = version

    def rows(self, sql: str, parameters: Parameters | None = None) -> list[Json]:
        rows: list[Json] = self.store.query(sql, parameters, run=self.name).to_pylist()
        return rows

    @cached_property
    def outline(self) -> list[Series]:
        """In the order in which they first ran."""
        return [Series(**row) for row in self.rows(_OUTLINE)]

    @cached_property
    def verdict(self) -> Json:
        found = why(self.store, self.name)
        return {"fault": found.as_json()["fault"], "lines": found.lines()}

    def tensors(self, site: str | None = None) -> list[str]:
        """The kinds of tensor that have statistics, with outputs first."""
        found = {series.tensor for series in self.outline if site in (None, series.site)}
        order = ("output", *TENSORS, *sorted(found))
        return [tensor for tensor in dict.fromkeys(order) if tensor in found]


class Runs:
    def __init__(self, store: Store, ask_agent: AskAgent = lambda _: None) -> None:
        self.store = store
        self.ask_agent = ask_agent
        self._read: dict[str, Run] = {}

    def open(self, name: str | None) -> Run:
        """By default, the latest."""
        name = self.store.find_run(name)
        directory = layout.run_directory(name)
        version = digest(repr([self.store.files.names(f"{directory}/{t}") for t in SCHEMAS]))
        if (run := self._read.get(name)) is None or run.version != version:
            run = self._read[name] = Run(self, name, version)
        return run
