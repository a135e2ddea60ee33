"""What the nodes of a run tell each other. Times are Unix seconds."""

from pydantic import BaseModel, ConfigDict


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)


class Switch(_Value):
    """All ranks that were attached at `time` change to a config."""

    time: float
    config: str
    from_step: int


class Alarm(_Value):
    """A rule has fired on one rank."""

    rule: str
    step: int
    config: str
    rank: int
    host: str
    started: float
    site: str
    message: str
    details: str
    sharded: bool = False
    """Whether the rank's dump is one shard of an array, so that the others should add theirs."""


class FiringVerdict(_Value):
    """All ranks that were attached at `time` respond to a firing. The node that made this
    verdict posts the webhook."""

    time: float
    rule: str
    step: int
    site: str
    message: str
    from_step: int
    sharded: bool = False

    def answers(self, alarm: Alarm) -> bool:
        return (self.rule, self.step) == (alarm.rule, alarm.step) and self.time >= alarm.started


class Note(_Value):
    """One node's file. It repeats all known decisions, so they survive the loss of any node."""

    node: str
    time: float
    step: int
    ranks: tuple[int, ...]
    """The ranks that are attached to this node now."""
    config: str
    waiting: bool
    """Whether any of those ranks needs a switch to `config`."""
    alarms: tuple[Alarm, ...]
    switches: tuple[Switch, ...]
    verdicts: tuple[FiringVerdict, ...]
