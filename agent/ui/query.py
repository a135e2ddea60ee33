"""Parses and validates the query string of a view's URL."""

from collections.abc import Collection, Iterable, Mapping

from debug_agent.agent.analysis import filters
from debug_agent.agent.errors import AgentError


class Query:
    """An empty value counts as none, as it does in a form."""

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        given = (values or {}).items()
        self.values = {key: str(value) for key, value in given if value not in (None, "")}

    def get(self, key: str) -> str | None:
        return self.values.get(key)

    def but(self, **changes: object) -> "Query":
        return Query(self.values | changes)

    def choice(self, key: str, choices: Collection[str]) -> str:
        """By default, the first."""
        value = self.values.get(key, next(iter(choices)))
        if value not in choices:
            raise AgentError(f"bad {key} {value!r}; choose from {', '.join(choices)}")
        return value

    def ranges(self, key: str) -> list[tuple[int, int]]:
        return filters.spans(self.get(key), key)

    def condition(self) -> str:
        """SQL for `steps`, `ranks` and `attempts`, made of nothing but parsed numbers."""
        return filters.within("", **{c: self.get(f"{c}s") for c in ("step", "rank", "attempt")})

    def bucket(self, first: int, last: int, most: int) -> int:
        """How many steps to pool, so that those asked for make at most about `most` points.

        It is a round number, so that a live picture does not shift with every step.
        """
        if spans := self.ranges("steps"):
            first, last = max(first, min(spans)[0]), min(last, max(b for _, b in spans))
        widths = (digit * 10**power for power in range(19) for digit in (1, 2, 5))
        return int(next(width for width in widths if width * most > last - first))

    def matching(self, names: Iterable[str]) -> list[str]:
        return filters.matching(names, self.get("match"))
