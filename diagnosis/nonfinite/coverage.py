"""Whether enough was watched around a NaN to be sure where it began."""

from collections.abc import Iterator

from debug_agent.diagnosis.finding import Doubt, Finding
from debug_agent.diagnosis.nonfinite.origin import Fault, is_inside
from debug_agent.diagnosis.nonfinite.wording import Unsure
from debug_agent.diagnosis.run import Run, Watcher

_MEASURED = """
    SELECT DISTINCT site FROM stats WHERE attempt = ? AND rank = ? AND step = ? AND tensor = ?
"""
_DROPPED = """
    SELECT 1 FROM events WHERE kind = 'dropped' AND cause = 'stats' AND attempt = ? AND rank = ?
    LIMIT 1
"""


def doubts(run: Run, found: Finding, fault: Fault, config: str, budgeted: bool) -> Iterator[Doubt]:
    """`budgeted` says whether the step was left to a rule with a budget."""
    seen = fault.seen
    tensor = "grad" if seen.phase == "backward" else "output"
    is_parameters = seen.tensor in ("weight_grad", "unclipped_grad")
    if budgeted and is_parameters and fault.inputs_finite is None:
        yield Doubt(Unsure.BACKWARD_BRACKET, (fault.site,))
    elif ":" not in fault.site and (sites := _unwatched(run, found, fault, config, tensor)):
        some = ", ".join(sites[:3]) + (", ..." if len(sites) > 3 else "")
        yield Doubt(Unsure.NOT_AUDITED if budgeted else Unsure.SPARSE, (len(sites), some))
    # No other site can have spoiled a weight or a buffer.
    if fault.inputs_finite is False and not (fault.already_bad or seen.tensor == "buffer"):
        yield Doubt(Unsure.FROM_OUTSIDE)
    if found.step and not _watched_step_before(run, found, config, tensor):
        yield Doubt(Unsure.EARLIER, (found.step - 1,))
    if run.values(_DROPPED, found.attempt, found.rank):
        yield Doubt(Unsure.DROPPED)


def _unwatched(run: Run, found: Finding, fault: Fault, config: str, tensor: str) -> list[str]:
    """The sites that may have made the NaN without showing it."""
    due = _due(run, config, found.rank, found.step, tensor)
    # Only its rows show whether a section with a budget or a limit has read a site.
    steady = [watcher for watcher in due if not (watcher.has_budget or watcher.may_stop)]
    place = found.attempt, found.rank, found.step
    measured = set() if steady == due else set(run.values(_MEASURED, *place, tensor))
    # A container, such as a list of layers, is never called and so has no rows of its own.
    containers = {name[:at] for name in measured for at, mark in enumerate(name) if mark == "."}
    return [
        name
        for name, site in sorted(run.sites.items())
        if ":" not in name
        and name not in measured
        and name not in containers
        and (not fault.inputs_finite or is_inside(name, fault.site))
        and not any(watcher.covers(name, site.type) for watcher in steady)
    ]


def _watched_step_before(run: Run, found: Finding, config: str, tensor: str) -> bool:
    """A rule with a budget counts, as it checks the loss and some gradients in every step."""
    place = found.attempt, found.rank, found.step - 1
    due = _due(run, run.config_at(*place, unknown=config), found.rank, found.step - 1, tensor)
    if any(watcher.is_rule or not (watcher.has_budget or watcher.may_stop) for watcher in due):
        return True
    return bool(due and run.values(_MEASURED, *place, tensor))


def _due(run: Run, config: str, rank: int, step: int, tensor: str) -> list[Watcher]:
    return [w for w in run.watchers(config, rank) if tensor in w.tensors and w.is_due(step)]
