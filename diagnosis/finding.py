"""What a rule has found."""

from collections.abc import Mapping
from typing import NamedTuple


class Finding(NamedTuple):
    """A condition is met. The engine decides whether the rule may fire."""

    message: str
    details: Mapping[str, object]
    site: str | None = None
    row: int | None = None
    """The reading that shows it, as a position in the `Columns`."""
    frames: str | None = None
    event: str = "rule"
    """Another kind of event, such as "notice", is only stored: the rule does not fire."""
