"""Every key of the config file. config.example.toml shows each; docs/config.md explains them."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from debug_agent.agent.config.fields import (
    Count,
    Duration,
    FlatPatterns,
    Name,
    Ranges,
    Section,
    SitePatterns,
    Size,
    Sources,
    words,
)
from debug_agent.agent.config.units import Span
from debug_agent.protos.words import ACTIONS, STEP_SOURCES, TENSORS

MAX_PROBES = 256


class Store(Section):
    url: Name = "runs"
    max_bytes: Size = 20 << 30


class Queue(Section):
    rows: Size = 64 << 20
    tensors: Size = 1 << 30


class Step(Section):
    source: Name = "auto"

    @field_validator("source")
    @classmethod
    def _any_case(cls, source: str) -> str:
        return source.lower() if source.lower() in ("auto", *STEP_SOURCES) else source


class Selection(Section):
    """The keys that choose sites."""

    match: SitePatterns = ()
    exclude: SitePatterns = ()
    type: FlatPatterns = ()
    op: FlatPatterns = ()
    source: Sources = ()

    @field_validator("match", "type", "op", "source")
    @classmethod
    def _not_empty(cls, patterns: tuple[object, ...]) -> tuple[object, ...]:
        if not patterns:
            raise ValueError("an empty list matches nothing; add a pattern, or remove the key")
        return patterns


class Probe(Selection):
    actions: Annotated[tuple[str, ...], words(*ACTIONS)] = ("stats",)
    tensors: Annotated[tuple[str, ...], words(*TENSORS)] = ("output",)
    ranks: Ranges = ()
    steps: Ranges = ()
    every: Count = 1
    runs: FlatPatterns = ()
    enabled: bool = True
    limit: Count | None = None
    expires: Duration | None = None
    max_bytes: Size | None = None
    callback: Name | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if not (self.match or self.type or self.op or self.source):
            raise ValueError(
                'it chooses no site; add match, type, op or source (match = "**" is all)'
            )
        if "call" in self.actions and self.callback is None:
            raise ValueError('the action "call" needs callback = "NAME", as in register_callback')
        if self.callback is not None and "call" not in self.actions:
            raise ValueError('its callback would never run; add "call" to its actions')
        return self


def _none_for_nobody(value: object) -> object:
    return None if value == [] or str(value).strip().lower() in ("", "none") else value


class Explain(Section):
    executions: bool = False
    compilations: bool = False
    print_ranks: Annotated[Ranges | None, BeforeValidator(_none_for_nobody)] = (Span(0, 0),)


class Compile(Section):
    arm: SitePatterns | None = None


class Graph(Section):
    msg: str = ""
    show_src: bool = False
    show_full_path: bool = False
    show_all_frames: bool = False
    path_filter: Name | None = None
    show_spec: bool = False

    @field_validator("path_filter")
    @classmethod
    def _compiles(cls, regex: str) -> str:
        try:
            re.compile(regex)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return regex


class Config(Section):
    store: Store = Store()
    queue: Queue = Queue()
    step: Step = Step()
    probe: dict[Name, Probe] = Field(default={}, max_length=MAX_PROBES)
    explain: Explain = Explain()
    compile: Compile = Compile()
    graph: dict[Name, Graph] = Field(default={})
