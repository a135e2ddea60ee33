"""Chooses the small files that one larger file should replace."""

from collections.abc import Sequence

from debug_agent.agent.store.quota import Part

FILES_AT_ONCE = 16
FEWEST_FILES = 4
MAX_BYTES = 16 << 20
MAX_ROWS = 400_000
LARGE_COMMIT_ROWS = 20_000
"""Commits this large are not compacted: their agent is too busy to write the rows twice."""


def choose(parts: Sequence[Part], table: str, max_bytes: int) -> list[Part]:
    """The newest consecutive files of one level, oldest first, or [] if there are too few.

    A file's level is how often its rows have been merged. Merging only within a level keeps a row
    from being rewritten more than a few times.
    """
    room = min(MAX_BYTES, max_bytes // 16)  # the quota removes whole files
    rows = MAX_ROWS
    chosen: list[Part] = []
    for part in reversed(parts):
        if part.table != table or part.name.rule:
            continue
        if not part.commits or (chosen and part.level != chosen[0].level):
            break
        if part.level == 0 and part.commits[0][1] >= LARGE_COMMIT_ROWS:
            break
        room -= part.size
        rows -= sum(count for _, count in part.commits)
        if room < 0 or rows < 0:
            return chosen if len(chosen) >= FEWEST_FILES else []
        chosen.insert(0, part)
    return chosen if len(chosen) >= FILES_AT_ONCE else []
