"""Whether enough was watched around a fault to be sure where it began."""

from debug_agent.agent.analysis.why.run import RunReader
from debug_agent.agent.config.rules import Rule
from debug_agent.agent.config.schema import Probe
from debug_agent.agent.config.units import covers
from debug_agent.diagnosis.nonfinite import origin as faults


def doubts(
    run: RunReader, attempt: int, step: int, rank: int, fault: faults.Fault, config_hash: str
) -> list[str]:
    tensor = "grad" if fault.seen.phase == "backward" else "output"
    due = [s for s in _selections(run, config_hash, rank, tensor) if s.is_due(step)]
    watching = [selection for selection in due if not _may_have_stopped(selection)]
    measured = set() if watching == due else _measured_sites(run, attempt, step, rank, tensor)
    unwatched = [
        name
        for name, site in sorted(run.sites.items())
        if ":" not in name
        and name not in measured
        and (not fault.inputs_finite or faults.is_inside(name, fault.site))
        and not any(selection.selector.covers(name, site["type"]) for selection in watching)
    ]
    found = []
    if unwatched and ":" not in fault.site:
        some = ", ".join(unwatched[:3]) + (", ..." if len(unwatched) > 3 else "")
        found.append(
            f"the probes were too sparse: {len(unwatched)} sites were not watched ({some})"
        )
    if fault.inputs_finite is False:
        found.append("it came from outside the watched sites: the data, the loss or another rank")
    if step and not _watched_step_before(run, attempt, step, rank, tensor, config_hash):
        found.append(f"step {step - 1} was not watched, so it may have begun earlier")
    dropped = "FROM events WHERE kind = 'dropped' AND cause = 'stats' AND attempt = ? AND rank = ?"
    if run.rows(dropped + " LIMIT 1", attempt, rank):
        found.append("some of this rank's statistics were dropped")
    return found


def _selections(run: RunReader, config_hash: str, rank: int, tensor: str) -> list[Probe | Rule]:
    """The probes and rules that would have shown a NaN in a module's `tensor` on this rank."""
    if (config := run.config(config_hash)) is None:
        return []
    selections: list[Probe | Rule] = [
        *(probe for probe in config.probe.values() if stores_statistics(probe)),
        *(rule for rule in config.rule.values() if rule.when == "nonfinite"),
    ]
    return [
        selection
        for selection in selections
        if selection.enabled
        and selection.is_for_run(run.name)
        and covers(selection.ranks, rank)
        and tensor in (selection.tensors or ())
        and not (selection.op or selection.source)
    ]


def stores_statistics(probe: Probe) -> bool:
    return not {"stats", "checksum", "histogram"}.isdisjoint(probe.actions)


def _may_have_stopped(selection: Probe | Rule) -> bool:
    """True if the probe has a limit or expiry, so that only its rows show if it was active."""
    return isinstance(selection, Probe) and bool(
        selection.limit or selection.expires or selection.max_bytes
    )


def _watched_step_before(
    run: RunReader, attempt: int, step: int, rank: int, tensor: str, config_hash: str
) -> bool:
    """Whether `step - 1` was watched, under the config in effect then, which may be an older
    one."""
    sql = """
        SELECT step, config FROM events WHERE kind = 'config' AND attempt = ? AND rank = ?
        ORDER BY step, seq
    """
    if changes := run.rows(sql, attempt, rank):
        earlier = [change["config"] for change in changes if change["step"] < step]
        config_hash = earlier[-1] if earlier else ""
    due = [s for s in _selections(run, config_hash, rank, tensor) if s.is_due(step - 1)]
    if not all(map(_may_have_stopped, due)):
        return True
    return bool(due and _measured_sites(run, attempt, step - 1, rank, tensor))


def _measured_sites(run: RunReader, attempt: int, step: int, rank: int, tensor: str) -> set[str]:
    sql = "SELECT site FROM stats WHERE attempt = ? AND step = ? AND rank = ? AND tensor = ?"
    return {row["site"] for row in run.rows(sql, attempt, step, rank, tensor)}
