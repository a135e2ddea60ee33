"""Every key of the config file. config.example.toml shows each; docs/config.md explains them."""

import re
from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from debug_agent.agent.config.fields import (
    AS_LIST,
    Count,
    Duration,
    Name,
    Ranges,
    Section,
    SitePatterns,
    Size,
    strings,
    suggest,
    words,
)
from debug_agent.agent.config.rules import Rule
from debug_agent.agent.config.selection import Selection
from debug_agent.agent.config.units import Span
from debug_agent.agent.store.location import check_no_keys, is_local
from debug_agent.protos.enums import ACTIONS, STEP_SOURCES, TENSORS

MAX_PROBES = 256


class Store(Section):
    url: Name = "runs"
    max_bytes: Size = 20 << 30
    spool: Name | None = None
    spool_bytes: Size = 1 << 30
    compact: bool = True
    keep_replaced: Duration = 120.0

    @field_validator("url", "spool")
    @classmethod
    def _can_be_a_path(cls, place: str) -> str:
        if "\0" in place:
            raise ValueError("it holds a NUL character; remove it")
        if re.search("://+$", place):
            raise ValueError('it names no place; write one such as "s3://bucket/runs"')
        return place

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str) -> str:
        check_no_keys(url)
        return url

    @field_validator("spool")
    @classmethod
    def _is_a_directory(cls, path: str) -> str:
        if not is_local(path):
            raise ValueError("it must be a directory on this machine's own disk")
        return path


class Cluster(Section):
    margin: Duration = 1.0
    wait: Duration = 30.0
    dead_after: Duration = 15.0


class Metrics(Section):
    listen: Name | None = None
    probes: Annotated[
        tuple[str, ...], PlainValidator(strings, json_schema_input_type=str | list[str]), AS_LIST
    ] = ()
    max_series: Count = 10_000

    @field_validator("listen")
    @classmethod
    def _has_a_port(cls, address: str) -> str:
        found = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", address)
        if not (found and 0 < int(found[1]) < 65536):
            raise ValueError('it must be a host and a port, such as "127.0.0.1:9464"')
        return address

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.probes and self.listen is None:
            raise ValueError('its probes would be served nowhere; add listen = "127.0.0.1:9464"')
        return self


class Queue(Section):
    rows: Size = 64 << 20
    tensors: Size = 1 << 30


class Step(Section):
    source: Name = "auto"

    @field_validator("source")
    @classmethod
    def _any_case(cls, source: str) -> str:
        return source.lower() if source.lower() in ("auto", *STEP_SOURCES) else source


class Probe(Selection):
    actions: Annotated[tuple[str, ...], words(*ACTIONS), AS_LIST] = ("stats",)
    tensors: Annotated[tuple[str, ...], words(*TENSORS), AS_LIST] = ("output",)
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
    rule: dict[Name, Rule] = Field(default={}, max_length=MAX_PROBES)
    explain: Explain = Explain()
    compile: Compile = Compile()
    graph: dict[Name, Graph] = Field(default={})
    cluster: Cluster = Cluster()
    metrics: Metrics = Metrics()

    @field_validator("metrics")
    @classmethod
    def _its_probes_can_be_served(cls, metrics: Metrics, info: ValidationInfo) -> Metrics:
        probes = info.data.get("probe")
        for name in metrics.probes if probes is not None else ():
            if (probe := (probes or {}).get(name)) is None:
                remedy = suggest(name, probes) if probes else "add it"
                raise ValueError(f"there is no probe {name!r}; {remedy}")
            if "stats" not in probe.actions:
                raise ValueError(f'the probe {name!r} gives no figures; add "stats" to its actions')
            if probe.type or probe.op or probe.source:  # a row names its site, not its probe
                raise ValueError(f"the probe {name!r} must choose by match and exclude alone")
        return metrics

    @field_validator("rule")
    @classmethod
    def _enabled_probes_exist(cls, rules: dict[str, Rule], info: ValidationInfo) -> dict[str, Rule]:
        probes = info.data.get("probe")  # absent if it has errors of its own
        for name, rule in rules.items():
            if probes is not None and rule.enable is not None and rule.enable not in probes:
                remedy = suggest(rule.enable, probes) if probes else "add it, with enabled = false"
                raise ValueError(
                    f"{name} enables a probe {rule.enable!r} that is not here; {remedy}"
                )
        return rules
