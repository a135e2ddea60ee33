"""The keys of `[rule.NAME]`."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from debug_agent.agent.config.fields import (
    AS_LIST,
    Count,
    Duration,
    Name,
    Ranges,
    Size,
    word,
    words,
)
from debug_agent.agent.config.selection import Selection
from debug_agent.diagnosis.kinds import KINDS
from debug_agent.diagnosis.loop.rule import CHECKS
from debug_agent.protos.enums import RESPONSES, STATISTICS, TENSORS
from debug_agent.protos.health import HEALTH_FIGURES

MAX_STEPS_KEPT = 1000

OWN_KEYS = {when: dict(kind.defaults) for when, kind in KINDS.items()}
"""The keys that only some conditions have, with their defaults."""

_SITE_KEYS = ("match", "exclude", "type", "op", "source", "tensors", "stat")

Number = Annotated[float, Field(allow_inf_nan=False)]


class Rule(Selection):
    when: Annotated[str, word(*KINDS)]
    then: Annotated[tuple[str, ...], words(*RESPONSES), AS_LIST] = ("log",)
    tensors: Annotated[tuple[str, ...], words(*TENSORS), AS_LIST] | None = None
    lookback: Annotated[int, Field(ge=0, le=MAX_STEPS_KEPT)] = 5
    cooldown: Annotated[int, Field(ge=0, le=2**62)] = 100
    limit: Count = 3
    hold_bytes: Size = 256 << 20
    enable: Name | None = None
    webhook: Name | None = None
    stop_within: Duration = 60.0
    stat: Annotated[str, word(*STATISTICS, *HEALTH_FIGURES)] | None = None
    above: Number | None = None
    below: Number | None = None
    factor: Annotated[Number, Field(gt=1)] | None = None
    window: Annotated[int, Field(ge=1, le=MAX_STEPS_KEPT)] | None = None
    count: Count | None = None
    after: Duration | None = None
    tolerance: Annotated[Number, Field(ge=0)] | None = None
    groups: list[Ranges] | None = None
    known_replicas: bool | None = None
    note: Name | None = None
    checks: Annotated[tuple[str, ...], words(*CHECKS), AS_LIST] | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_its_condition(cls, keys: object) -> object:
        if (
            not isinstance(keys, dict)
            or (when := str(keys.get("when")).strip().lower()) not in OWN_KEYS
        ):
            return keys
        for key in keys:
            owners = [condition for condition, own in OWN_KEYS.items() if key in own]
            if owners and when not in owners:
                raise ValueError(f"{key} is for {' or '.join(owners)}, not for {when}; remove it")
        if "note" not in keys:
            figure = HEALTH_FIGURES.get(str(keys.get("stat")).strip().lower())
            return OWN_KEYS[when] | ({"tensors": figure.tensors[0]} if figure else {}) | keys
        if (defaults := KINDS[when].note_defaults) is None:
            owners = [name for name, kind in KINDS.items() if kind.note_defaults is not None]
            raise ValueError(f"note is for {' or '.join(owners)}, not for {when}; remove it")
        if extra := [key for key in _SITE_KEYS if key in keys]:
            raise ValueError(f"it watches a note, and {extra[0]} is for sites; remove one of them")
        return dict(defaults) | keys

    @field_validator("webhook")
    @classmethod
    def _is_a_web_address(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # whose message would show a part of the URL
            usable = False
        if not usable:
            raise ValueError("it must start with http:// or https:// and a host")
        if not re.fullmatch("[!-~]+", url):
            raise ValueError("it must be ASCII without spaces; percent-encode the rest")
        return url

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.when == "threshold" and self.above is None and self.below is None:
            raise ValueError("a threshold needs above, below or both")
        if (figure := HEALTH_FIGURES.get(self.stat or "")) and self.tensors not in [
            (tensor,) for tensor in figure.tensors
        ]:
            raise ValueError(
                f"{self.stat} is made from one kind of tensor, {' or '.join(figure.tensors)}; "
                f"remove tensors, and it takes {figure.tensors[0]}"
            )
        if "replay" in self.then and (self.when != "nonfinite" or self.note):
            raise ValueError('"replay" is for a nonfinite rule on sites; take it out of then')
        if "dump" in self.then and self.tensors is None and self.note is None:
            raise ValueError(f'{self.when} has no tensor to dump; use "enable" with a probe')
        for response, value in (("enable", self.enable), ("webhook", self.webhook)):
            if response in self.then and value is None:
                raise ValueError(f'then has "{response}", so it needs the key {response} too')
            if response not in self.then and value is not None:
                raise ValueError(f'its key {response} would do nothing; add "{response}" to then')
        return self
