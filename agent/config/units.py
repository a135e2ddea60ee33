"""Sizes, durations, ranges and source lines, as they are written in the config."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

LARGEST = 2**62

_NUMBER = r"([0-9]{1,19}(?:\.[0-9]{1,19})?) ?"
_BYTES = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


class Span(NamedTuple):
    """Inclusive; `last` is None when it is open."""

    first: int
    last: int | None

    def __str__(self) -> str:
        if self.first == self.last:
            return str(self.first)
        return f"{self.first}-{'' if self.last is None else self.last}"


class SourceLines(NamedTuple):
    file: str
    lines: Span

    def __str__(self) -> str:
        whole = self.lines == (0, None) and ":" not in self.file
        return self.file if whole else f"{self.file}:{self.lines}"


def parse_size(value: object) -> int:
    found = re.fullmatch(_NUMBER + "([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _BYTES:
        raise ValueError(f'{value!r} is not a size; write one such as "500MB" or "20GiB"')
    size = int(Decimal(found[1]) * _BYTES[found[2]])
    if not 0 < size <= LARGEST:
        raise ValueError(f"the size {value!r} is out of range; give one from 1 byte to 4096PiB")
    return size


def format_size(size: int) -> str:
    """Exact, in the largest unit that divides it."""
    unit = max((u for u, n in _BYTES.items() if u and size % n == 0), key=_BYTES.__getitem__)
    return f"{size // _BYTES[unit]}{unit.upper().replace('I', 'i')}"


def parse_duration(value: object) -> float:
    """In seconds."""
    text, part = str(value).strip().lower(), _NUMBER + "(ms|min|[smhd]) ?"
    if not re.fullmatch(f"(?:{part}){{1,5}}", text):
        raise ValueError(f'{value!r} is not a duration; write one such as "90s", "30m" or "1h30m"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    if not 0.001 <= seconds <= 36500 * 86400:
        raise ValueError("a duration must be longer than zero: give one from 1ms to 36500d")
    return seconds


def format_duration(seconds: float) -> str:
    return f"{Decimal(repr(seconds)).normalize():f}s"


def parse_share(value: object) -> float:
    """From a percentage to a fraction of 1."""
    if not (found := re.fullmatch(_NUMBER + "%", str(value).strip())):
        raise ValueError(f'{value!r} is not a share of the time; write one such as "1%" or "0.5%"')
    if not 0 < (percent := Decimal(found[1])) <= 100:
        raise ValueError(f"the share {value!r} is out of range; give one above 0%, up to 100%")
    return float(percent / 100)


def format_share(share: float) -> str:
    return f"{(Decimal(repr(share)) * 100).normalize():f}%"


def parse_ranges(value: object) -> tuple[Span, ...]:
    """Parses ranges such as "0,2-5". An empty result means "all"."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if text.strip().lower() in ("all", "*"):
        return ()
    return tuple(_span(part) for part in text.split(","))


def covers(spans: Sequence[Span], number: int) -> bool:
    return not spans or any(a <= number and (b is None or number <= b) for a, b in spans)


def format_ranges(spans: tuple[Span, ...]) -> str:
    return ",".join(map(str, spans)) or "all"


def parse_source(text: str) -> SourceLines:
    file, colon, lines = text.rpartition(":")
    file, span = (file, _span(lines)) if colon else (text, Span(0, None))
    if not (file := re.sub(r"^(?:\s|\.?/)+", "", file).rstrip()):
        raise ValueError(f'{text!r} names no file; write "model.py" or "model.py:40-80"')
    return SourceLines(file, span)


def _span(text: str) -> Span:
    found = re.fullmatch(r"([0-9]{1,18})(?: *(-) *([0-9]{1,18})?)?", text.strip())
    if not found:
        raise ValueError(f'{text.strip()!r} is not a number or a range such as "2-5" or "100-"')
    first = int(found[1])
    last = int(found[3]) if found[3] else None if found[2] else first
    if last is not None and last < first:
        raise ValueError(f'the range {text.strip()!r} runs backwards; write "{last}-{first}"')
    return Span(first, last)
