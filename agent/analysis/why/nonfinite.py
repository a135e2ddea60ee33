"""Finds a run's first unexpected NaN or inf, and the rank where it began.

diagnosis/nonfinite/origin.py finds the site within one rank's step; this module compares the ranks.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from debug_agent.agent.analysis.why.coverage import doubts
from debug_agent.agent.analysis.why.replays import with_replay
from debug_agent.agent.analysis.why.run import Row, RunReader
from debug_agent.diagnosis.nonfinite import origin as faults

GROWTH_STEPS = 10

# One scan finds the steps worth a closer look. Of steps that have non-finite values in the same
# tensors, only the first is kept: an attention mask puts inf into every step of a run.
CANDIDATES = f"""
    WITH bad AS (
        SELECT * FROM stats ANTI JOIN (
            SELECT attempt, rank, step FROM notes
            WHERE key = '{faults.GRAD_SCALE}' AND number >= 1 AND NOT isnan(number)
        ) AS scaled ON stats.attempt = scaled.attempt AND stats.rank = scaled.rank
            AND stats.step = scaled.step AND tensor LIKE '%grad'
        WHERE (nan > 0 OR inf > 0) AND {{scope}}
    ), steps AS (
        SELECT attempt, step, bool_or(nan > 0) AS has_nan,
            bit_xor(DISTINCT hash(site, tensor, path, phase)) AS places
        FROM bad GROUP BY attempt, step
    )
    SELECT attempt, step FROM steps
    QUALIFY row_number() OVER (PARTITION BY has_nan, places ORDER BY attempt, step) = 1
    UNION (
        SELECT attempt, step FROM notes
        WHERE key = '{faults.LOSS}' AND NOT isfinite(number) AND {{scope}}
        ORDER BY attempt, step LIMIT 1)
    ORDER BY attempt, step
"""

READINGS = f"""
    SELECT rank, config, {", ".join(f'"{name}"' for name in faults.Reading._fields)} FROM stats
    WHERE attempt = ? AND step = ? AND nan IS NOT NULL AND {{scope}}
    QUALIFY bool_or(nan > 0 OR inf > 0) OVER (PARTITION BY rank) ORDER BY rank
"""

GROWTH = f"""
    SELECT step, max(greatest(abs(min), abs(max))) AS absmax FROM stats
    WHERE attempt = $1 AND rank = $2 AND step BETWEEN $3 - {GROWTH_STEPS} AND $3 - 1
        AND site = $4 AND tensor = $5 AND path = $6
    GROUP BY step ORDER BY step
"""

LAST_FINITE = """
    SELECT max(step) AS step FROM stats WHERE attempt = ? AND rank = ? AND step < ?
        AND site = ? AND tensor = ? AND path = ? AND nan = 0 AND inf = 0
"""


class _RankFault(NamedTuple):
    """The first fault in one rank's own rows."""

    rank: int
    fault: faults.Fault
    config: str

    @property
    def order(self) -> tuple[bool, bool, int]:
        """A sort key, earliest first. A value that was passed in, or was seen after the gradients'
        all-reduce, sorts after a value that this rank computed."""
        seen = self.fault.seen
        given = seen.tensor in ("input", "grad") and self.fault.inputs_finite is False
        return (
            given,
            seen.phase == "backward" and seen.tensor not in ("grad", "input_grad"),
            self.fault.position,
        )


def first_nonfinite(run: RunReader) -> Row | None:
    benign = {tuple(key) for firing in run.firings for key in firing["details"].get("benign", ())}
    for candidate in run.rows(CANDIDATES.format(scope=run.scope)):
        attempt, step = candidate["attempt"], candidate["step"]
        notes = _notes(run, attempt, step)
        if found := _judge_ranks(run, attempt, step, notes, benign):
            return with_replay(run, _describe(run, attempt, step, found))
        for rank, own in sorted(notes.items()):
            if not math.isfinite(loss := own.get(faults.LOSS, 0)):
                return with_replay(run, _loss_only_fault(attempt, step, rank, loss))
    return None


def _notes(run: RunReader, attempt: int, step: int) -> dict[int, dict[str, float]]:
    sql = f"""
        SELECT rank, key, number FROM notes
        WHERE attempt = ? AND step = ? AND key IN (?, ?) AND number IS NOT NULL AND {run.scope}
        ORDER BY isfinite(number) DESC, seq
    """
    notes: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for row in run.rows(sql, attempt, step, faults.LOSS, faults.GRAD_SCALE):
        notes[row["rank"]][row["key"]] = row["number"]
    return notes


def _judge_ranks(
    run: RunReader,
    attempt: int,
    step: int,
    notes: dict[int, dict[str, float]],
    benign: set[faults.Key],
) -> list[_RankFault]:
    """Each rank's first fault in the step. If no rank has one, the step's forward infinities were
    harmless, and are added to `benign`."""
    table = run.store.query(READINGS.format(scope=run.scope), [attempt, step], run=run.name)
    points = {name for name, site in run.sites.items() if site["type"] == "inspect"}
    found, infinite = [], set()
    everything = (
        row
        for batch in table.to_batches(10_000)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    for rank, group in itertools.groupby(everything, key=lambda row: row[0]):
        rows = list(group)
        readings = [faults.Reading._make(row[2:]) for row in rows]
        infinite |= {r.key for r in readings if r.inf and r.phase == "forward"}
        if fault := faults.first_fault(readings, notes.get(rank, {}), benign, points):
            found.append(_RankFault(rank, fault, rows[0][1]))
    if not found:
        benign |= infinite
    return found


def _describe(run: RunReader, attempt: int, step: int, found: list[_RankFault]) -> Row:
    first = min(found, key=lambda local: local.order)
    rank, fault, seen = first.rank, first.fault, first.fault.seen
    together = [local.rank for local in found if local.order == first.order]
    unsure = doubts(run, attempt, step, rank, fault, first.config)
    if fault.already_bad or seen.tensor == "buffer":  # which no other site can have caused
        unsure = [doubt for doubt in unsure if "outside the watched" not in doubt]
    if len(together) > 1 and first.order[1]:
        unsure.append("it was first seen after the gradients were shared, so its rank is unknown")
    kind = "grad" if seen.tensor == "input_grad" else seen.tensor
    grown = (seen.site, seen.tensor, seen.path) if kind != "input" else (fault.site, "output", "")
    dumps = run.dumps_near(attempt, step, rank, [fault.site, seen.site])
    state = {}
    if bad := fault.already_bad:
        last = run.rows(LAST_FINITE, attempt, rank, step, *bad.key)[0]["step"]
        state["already_bad"] = _named(bad) | {"last_finite": last}
    if fault.spoiled and fault.spoiled != seen:
        state["spoiled"] = _named(fault.spoiled)
    return state | {
        "kind": fault.kind,
        "step": step,
        "rank": rank,
        "site": fault.site,
        "phase": seen.phase,
        "source": run.source_of(fault.site),
        "attempt": attempt,
        "seq": seen.seq,
        "seen_at": seen.site,
        "tensor": seen.tensor,
        "path": seen.path,
        "call": seen.call,
        "message": f"{seen.nan} NaN and {seen.inf} inf among {seen.numel} values",
        "inputs_finite": fault.inputs_finite,
        "began_on": together,
        "spread_to": [local.rank for local in found if local.rank not in together],
        "growth": run.rows(GROWTH, attempt, rank, step, *grown),
        "dumps": [dump["id"] for dump in dumps],
        "dump_files": dumps,
        "sure": not unsure,
        "doubts": unsure,
    }


def _named(row: faults.Reading) -> Row:
    kind = "nan" if row.nan else "inf"
    return {"site": row.site, "tensor": row.tensor, "path": row.path, "kind": kind}


def _loss_only_fault(attempt: int, step: int, rank: int, loss: float) -> Row:
    return {
        "kind": "nan" if math.isnan(loss) else "inf",
        "step": step,
        "rank": rank,
        "site": None,
        "phase": "forward",
        "source": None,
        "attempt": attempt,
        "seq": 0,
        "message": f"the noted loss is {loss}",
        "sure": False,
        "doubts": ['no watched tensor shows it; add a rule with when = "nonfinite"'],
    }
