"""The faults that rules have reported, other than a tensor's NaN or inf, and their notices."""

from debug_agent.agent.analysis.why import hangs, spikes
from debug_agent.agent.analysis.why.run import Row, RunReader
from debug_agent.diagnosis.nonfinite.origin import LOSS
from debug_agent.protos.processes import user_line

MAX_RESETS = 8


def rule_faults(run: RunReader) -> list[Row]:
    """Each rule's first firing as a fault, in order of occurrence; for `training_loop`, each
    check's."""
    firsts: dict[tuple[str, object], Row] = {}
    for firing in sorted(run.firings, key=_largest_rise_first):
        details = firing["details"]
        when, key = details.get("when"), (firing["cause"], str(details.get("check")))
        if key not in firsts and (when != "nonfinite" or details.get("note") not in (None, LOSS)):
            firsts[key] = _stall(run, firing) if when == "stall" else _fault(run, firing)
    faults = list(firsts.values())
    if reset := _harmful_reset(run):
        faults = [*(fault for fault in faults if not spikes.follows(fault, reset)), reset]
    return faults


def rule_notices(run: RunReader) -> list[Row]:
    """One notice for each finding, however many ranks have reported it."""
    reset = _harmful_reset(run)
    found: dict[tuple[object, ...], Row] = {}
    for row in run.notices:
        details = row["details"]
        is_reset = reset and (row["step"], row["message"]) == (reset["step"], reset["message"])
        if not (is_reset or (reset and spikes.follows(row | details, reset))):
            notice = {
                key: details[key] for key in ("check", "parameters", "note") if key in details
            }
            notice |= {key: row[key] for key in ("rank", "step", "attempt")}
            message, advice = row["message"] or "", details.get("advice")
            notice |= {
                "kind": details.get("when"),
                "cause": f"{message[:1].upper()}{message[1:]} (step {row['step']})"
                + (f"; {advice}." if advice else "."),
                "user_source": user_line((row["frames"] or "").splitlines()),
            }
            found.setdefault((row["cause"], details.get("note") or message), notice)
    return [*found.values(), *_same_batches(run)]


def _largest_rise_first(firing: Row) -> tuple[int, int, float]:
    """A sort key: by attempt and step, and within a step the rank whose loss rose most first."""
    details = firing["details"]
    rise = details["value"] - details["usual"] if "usual" in details else 0
    return firing["attempt"] or 0, firing["step"] or 0, -rise


def _harmful_reset(run: RunReader) -> Row | None:
    """A reset of the optimizer may be intended, and is only a notice, unless the loss then rose."""
    resets = [row for row in run.notices if row["details"].get("check") == "optimizer_reset"]
    for reset in resets[:MAX_RESETS]:
        if rise := spikes.rise_after(run, reset):
            cause = (
                f"{reset['message']} at step {reset['step']}, and the loss then rose from about "
                f"{rise['usual']:.3g} to {rise['peak']:.3g} at step {rise['step']}."
            )
            return _fault(run, reset) | {"cause": cause}
    return None


def _same_batches(run: RunReader) -> list[Row]:
    sql = f"""
        SELECT attempt, min(step) AS step, list(DISTINCT rank ORDER BY rank) AS ranks FROM events
        WHERE kind = 'batches' AND {run.scope} GROUP BY attempt, details
        HAVING len(ranks) > 1 ORDER BY attempt, ranks LIMIT 1
    """
    advice = "give each its own data, as with DistributedSampler"
    return [
        {
            "kind": "training_loop",
            "check": "same_batch",
            "cause": f"{len(row['ranks'])} data-parallel ranks get the same batches; {advice}.",
            "user_source": None,
            **row,
        }
        for row in run.rows(sql)
    ]


def _fault(run: RunReader, firing: Row) -> Row:
    details, site = firing["details"], firing["site"]
    place = firing["attempt"], firing["step"], firing["rank"]
    dumps = run.dumps_near(*place, [site]) if site else []
    fault = dict(details) | {
        **{
            key: firing[key]
            for key in ("step", "rank", "site", "attempt", "seq", "time", "message")
        },
        "kind": details.get("kind" if details.get("when") == "nonfinite" else "when"),
        "phase": details.get("phase"),
        "source": run.source_of(site) or details.get("source"),
        "rule": firing["cause"],
        "frames": (firing["frames"] or "").splitlines(),
        "dumps": [dump["id"] for dump in dumps],
        "dump_files": dumps,
        "sure": True,
        "doubts": [],
    }
    return spikes.with_changes(run, fault) if details.get("note") else fault


def _stall(run: RunReader, first: Row) -> Row:
    """One stuck rank stalls all, so their firings are judged together."""
    stalled = [
        _fault(run, firing)
        for firing in run.firings
        if (firing["cause"], firing["attempt"]) == (first["cause"], first["attempt"])
        and firing["step"] <= first["step"] + 1
    ]
    return hangs.of_stall(run, stalled)
