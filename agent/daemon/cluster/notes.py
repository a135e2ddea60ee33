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


class Verdict(_Value):
    """All ranks that were attached at `time` respond to a firing. Its maker posts the webhook."""

    time: float
    rule: str
    step: int
    site: str
    message: str
    from_step: int

    def answers(self, alarm: Alarm) -> bool:
        return (self.rule, self.step) == (alarm.rule, alarm.step) and self.time >= alarm.started


class Note(_Value):
    """One node's file. Every node repeats the decisions that it knows, so they outlive any one."""

    node: str
    time: float
    step: int
    ranks: tuple[int, ...]
    """Those attached now."""
    config: str
    waiting: bool
    """Whether any of them needs a switch to `config`."""
    alarms: tuple[Alarm, ...]
    switches: tuple[Switch, ...]
    verdicts: tuple[Verdict, ...]
