"""The rows that were committed between two listings, whichever files hold them by now."""

from collections.abc import Iterable

from debug_agent.agent.store import parquet
from debug_agent.agent.store.files import Files
from debug_agent.agent.store.parts import PartName

EVERY_ROW = range(2**62)

WriterKey = tuple[str, str, str]


class NewRows:
    def __init__(self, files: Files, earlier: set[str], later: set[str]) -> None:
        self._files = files
        self._paths = later - earlier
        self._after, self._until = _last_commits(earlier), _last_commits(later)

    def rows(self, path: str) -> range:
        """The range of the file's rows that were committed between the two listings."""
        if (found := _parse(path)) is None:
            return EVERY_ROW if path in self._paths else range(0)
        writer_key, name = found
        after, until = self._after.get(writer_key, -1), self._until.get(writer_key, -1)
        if after < name.first and name.last <= until:
            return EVERY_ROW
        if name.last <= after or until < name.first:
            return range(0)
        commits = parquet.read_commits(self._files, path)
        return range(*(sum(rows for n, rows in commits if n <= edge) for edge in (after, until)))


def _parse(path: str) -> tuple[WriterKey, PartName] | None:
    directory, _, file = path.rpartition("/")
    name = PartName.parse(file)
    return None if name is None else ((directory, name.node, name.writer), name)


def _last_commits(paths: Iterable[str]) -> dict[WriterKey, int]:
    last: dict[WriterKey, int] = {}
    for writer_key, name in filter(None, map(_parse, paths)):
        last[writer_key] = max(last.get(writer_key, -1), name.last)
    return last
