"""What one commit carries: to the store, or to the spool on its way there."""

from dataclasses import dataclass, field
from pathlib import Path

from debug_agent.agent.daemon.decode import Rows
from debug_agent.agent.store.ledger import Steps


@dataclass(frozen=True)
class Arrival:
    """A batch. For a dump, `tensor` is its finished file."""

    run: str
    rank: int
    host: str
    process: str
    """The stream of the process that it is about."""
    stream: str
    """The stream that numbered it: the agent's own, for what the agent says of a process."""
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
