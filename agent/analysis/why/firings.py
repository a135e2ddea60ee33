"""The faults that rules have reported, other than NaN and inf."""

from debug_agent.agent.analysis.why.run import Row, Run

_WAITING_FOR_OTHERS = (
    "/torch/distributed/",
    "/torch/nn/parallel/",
    "/torch/autograd/",
    "/jax/_src/",
)


def rule_faults(run: Run) -> list[Row]:
    """The first of each rule, in order."""
    firsts: dict[str, Row] = {}
    for firing in run.firings:
        when = firing["details"].get("when")
        if when != "nonfinite" and firing["cause"] not in firsts:
            firsts[firing["cause"]] = (
                _stall(run, firing) if when == "stall" else _fault(run, firing)
            )
    return list(firsts.values())


def _fault(run: Run, firing: Row) -> Row:
    details, site = firing["details"], firing["site"]
    place = firing["attempt"], firing["step"], firing["rank"]
    dumps = run.dumps_near(*place, [site]) if site else []
    return dict(details) | {
        **{key: firing[key] for key in ("step", "rank", "site", "attempt", "seq", "message")},
        "kind": details.get("when"),
        "phase": details.get("phase"),
        "source": run.source_of(site) or details.get("source"),
        "rule": firing["cause"],
        "frames": (firing["frames"] or "").splitlines(),
        "dumps": [dump["id"] for dump in dumps],
        "dump_files": dumps,
        "sure": True,
        "doubts": [],
    }


def _is_waiting(firing: Row) -> bool:
    innermost = (firing["frames"] or "").partition("\n")[0]
    return any(library in innermost for library in _WAITING_FOR_OTHERS)


def _stall(run: Run, first: Row) -> Row:
    """Every rank stalls. The one to look at is not in a collective, and has come the least far."""
    stalled = [
        firing
        for firing in run.firings
        if (firing["cause"], firing["attempt"]) == (first["cause"], first["attempt"])
        and firing["step"] <= first["step"] + 1
    ]
    culprit = min(stalled, key=lambda f: (_is_waiting(f), f["step"], f["details"].get("visits", 0)))
    fault, reported = _fault(run, culprit), {firing["rank"] for firing in stalled}
    ranks = run.rows("SELECT DISTINCT rank FROM events WHERE attempt = ?", first["attempt"])
    silent = sorted({row["rank"] for row in ranks} - reported)
    if _is_waiting(culprit) and silent:
        fault |= {"rank": silent[0], "site": None, "phase": None, "source": None, "frames": []}
        fault |= {"message": "the others wait for it, and it has reported nothing", "sure": False}
        fault["doubts"] = ["it may have died, left, or be in native code that holds the GIL"]
    elif _is_waiting(culprit) and len(reported) > 1:
        fault |= {"sure": False, "doubts": ["every rank is waiting; this one came the least far"]}
    return fault | {"waiting": sorted(reported - {fault["rank"]})}
