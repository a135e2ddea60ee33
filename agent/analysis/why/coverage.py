"""Whether enough was watched around a fault to be sure where it began."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from debug_agent.agent.analysis.why.run import Run
from debug_agent.agent.config import globs
from debug_agent.agent.config.loader import parse
from debug_agent.agent.config.selection import Selection
from debug_agent.agent.errors import ConfigError
from debug_agent.agent.store.layout import config_file
from debug_agent.protos import faults


def doubts(
    run: Run, attempt: int, step: int, rank: int, fault: faults.Fault, config_hash: str
) -> list[str]:
    watching = _selections(run, config_hash, "grad" if fault.seen.phase == "backward" else "output")
    unwatched = [
        name
        for name, site in sorted(run.sites.items())
        if ":" not in name
        and (not fault.inputs_finite or faults.is_inside(name, fault.site))
        and not any(_covers(selection, name, site["type"]) for selection in watching)
    ]
    found = []
    if unwatched and ":" not in fault.site:
        some = ", ".join(unwatched[:3]) + (", ..." if len(unwatched) > 3 else "")
        found.append(
            f"the probes were too sparse: {len(unwatched)} sites were not watched ({some})"
        )
    if fault.inputs_finite is False:
        found.append("it came from outside the watched sites: the data, the loss or another rank")
    if step and not any(_is_due(selection, step - 1) for selection in watching):
        found.append(f"step {step - 1} was not watched, so it may have begun earlier")
    dropped = "FROM events WHERE kind = 'dropped' AND cause = 'stats' AND attempt = ? AND rank = ?"
    if run.rows(dropped + " LIMIT 1", attempt, rank):
        found.append("some of this rank's statistics were dropped")
    return found


def _selections(run: Run, config_hash: str, tensor: str) -> list[Selection]:
    """The probes and rules that would have shown a NaN in a module's `tensor`."""
    if not re.fullmatch("[0-9a-f]+", config_hash or ""):
        return []
    try:
        path = config_file(config_hash)
        config = parse(Path(path), run.store.files.read(path).decode()).config
    except (OSError, UnicodeDecodeError, ConfigError):
        return []
    probes = [p for p in config.probe.values() if {"stats", "checksum"} & set(p.actions)]
    rules = [rule for rule in config.rule.values() if rule.when == "nonfinite"]
    return [
        selection
        for selection, tensors in [
            *((p, p.tensors) for p in probes),
            *((r, r.tensors) for r in rules),
        ]
        if selection.enabled
        and tensor in (tensors or ())
        and not (selection.op or selection.source)
    ]


@lru_cache(maxsize=1024)
def _compiled(regex: Callable[[Sequence[str]], str], patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(regex(patterns), re.DOTALL)


def _covers(selection: Selection, name: str, type_name: str) -> bool:
    def meets(regex: Callable[[Sequence[str]], str], patterns: tuple[str, ...], text: str) -> bool:
        return bool(_compiled(regex, patterns).fullmatch(f"{text}."))

    return (
        (not selection.match or meets(globs.site_regex, selection.match, name))
        and not (selection.exclude and meets(globs.site_regex, selection.exclude, name))
        and (not selection.type or meets(globs.flat_regex, selection.type, type_name))
    )


def _is_due(selection: Selection, step: int) -> bool:
    within = (first <= step and (last is None or step <= last) for first, last in selection.steps)
    return step % selection.every == 0 and (not selection.steps or any(within))
