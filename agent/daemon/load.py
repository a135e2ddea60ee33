"""A load is the batches and configs of one commit, on their way to the store or the spool."""

from dataclasses import dataclass, field
from pathlib import Path

from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.store.ledger import Steps


@dataclass(frozen=True)
class Arrival:
    """One received batch. For a dump, `tensor` is the path of its completed file."""

    run: str
    rank: int
    host: str
    process: str
    """The stream id of the process that the rows describe."""
    stream: str
    """The stream that `sequence` counts in. For events that the agent creates, it is the
    agent's."""
    sequence: int
    tables: dict[str, Rows]
    tensor: Path | None = None
    firings: tuple[Steps, ...] = ()

    @property
    def size(self) -> int:
        names = len(self.run) + len(self.host)
        return sum(rows.size + rows.count * names for rows in self.tables.values())


@dataclass
class Load:
    configs: dict[str, str] = field(default_factory=dict)
    arrivals: list[Arrival] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.configs or self.arrivals)
