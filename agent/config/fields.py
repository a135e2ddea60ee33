"""The kinds of value that config keys take, each with its parser and its printed form."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    StrictStr,
    StringConstraints,
)

from debug_agent.agent.config import globs, units
from debug_agent.protos.tables import MAX_NAME_CHARS


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The remedy for a word that is not among the valid ones."""
    choices = list(valid)
    if nearest := difflib.get_close_matches(wrong[:100].lower(), choices, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"use one of {', '.join(choices)}"


def strings(value: object) -> tuple[str, ...]:
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError("it must be a string in quotes, or a list of them")
    return tuple(items)


def words(*valid: str) -> PlainValidator:
    """One or more of `valid`, in any letter case."""

    def parse(value: object) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(word.strip().lower() for word in strings(value)))
        if not chosen:
            raise ValueError(f"the list is empty; use one or more of {', '.join(valid)}")
        for word in chosen:
            if word not in valid:
                raise ValueError(f"{word!r} is not known; {suggest(word, valid)}")
        return chosen

    one: dict[str, Any] = {"enum": list(valid)}
    schema = Field(json_schema_extra={"anyOf": [one, {"type": "array", "items": one}]})
    return PlainValidator(parse, json_schema_input_type=Annotated[Any, schema])


def word(*valid: str) -> PlainValidator:
    """Exactly one of `valid`, in any letter case."""

    def parse(value: object) -> str:
        if not isinstance(value, str) or value.strip().lower() not in valid:
            raise ValueError(f"{value!r} is not known; {suggest(str(value), valid)}")
        return value.strip().lower()

    schema = Field(json_schema_extra={"enum": list(valid)})
    return PlainValidator(parse, json_schema_input_type=Annotated[str, schema])


def _patterns(compile_all: Callable[[Sequence[str]], str]) -> PlainValidator:
    def parse(value: object) -> tuple[str, ...]:
        compile_all(patterns := strings(value))
        return patterns

    return PlainValidator(parse, json_schema_input_type=str | list[str])


def _sources(value: object) -> tuple[units.SourceLines, ...]:
    return tuple(map(units.parse_source, strings(value)))


Name = Annotated[StrictStr, StringConstraints(min_length=1, max_length=MAX_NAME_CHARS)]
Count = Annotated[int, Field(ge=1, le=units.LARGEST)]
AS_LIST = PlainSerializer(list)
SitePatterns = Annotated[tuple[str, ...], _patterns(globs.site_regex), AS_LIST]
FlatPatterns = Annotated[tuple[str, ...], _patterns(globs.flat_regex), AS_LIST]
Size = Annotated[
    int,
    PlainValidator(units.parse_size, json_schema_input_type=str | int),
    PlainSerializer(units.format_size),
]
Duration = Annotated[
    float,
    PlainValidator(units.parse_duration, json_schema_input_type=str),
    PlainSerializer(units.format_duration),
]
Share = Annotated[
    float,
    PlainValidator(units.parse_share, json_schema_input_type=str),
    PlainSerializer(units.format_share),
]
Ranges = Annotated[
    tuple[units.Span, ...],
    PlainValidator(units.parse_ranges, json_schema_input_type=str | int | list[str | int]),
    PlainSerializer(units.format_ranges),
]
Sources = Annotated[
    tuple[units.SourceLines, ...],
    PlainValidator(_sources, json_schema_input_type=str | list[str]),
    PlainSerializer(lambda sources: [str(source) for source in sources]),
]
