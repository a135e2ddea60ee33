"""Matches a config's patterns against a run's listed sites, by the same rules as the adapters."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from debug_agent.agent.config.nearest import nearest
from debug_agent.agent.config.schema import Config
from debug_agent.agent.config.selection import Selection
from debug_agent.diagnosis.run import ListedSite


@dataclass(frozen=True)
class MatchResult:
    kind: str
    name: str
    sites: list[str]
    unmatched: bool
    """True if the patterns certainly match nothing; False if they match, or if that is unknown."""
    note: str


def try_patterns(config: Config, known: Sequence[ListedSite]) -> list[MatchResult]:
    sections: dict[str, Mapping[str, Selection]] = {
        "probe": config.probe,
        "rule": {name: rule for name, rule in config.rule.items() if rule.tensors},
    }
    return [
        try_selection(kind, name, selection, known)
        for kind, selections in sections.items()
        for name, selection in selections.items()
    ]


def try_selection(
    kind: str, name: str, selection: Selection, known: Sequence[ListedSite]
) -> MatchResult:
    selector = selection.selector
    ops = {k: enclosing for k in known if (enclosing := _enclosing(k)) is not None}
    outer = [k for k in known if k not in ops]
    sites = [k.site for k in outer if selector.covers(k.site, k.type)]
    if sites and selector.chooses_ops:
        covered = set(sites)
        inside = [op for op, enclosing in ops.items() if enclosing in covered]
        sites = [op.site for op in inside if selector.covers_op(op.type, op.source)]
        if not sites and not inside:
            note = f"cannot tell: the run listed no op in the {len(covered)} sites around"
            return MatchResult(kind, name, [], False, note)
        outer = inside
    if sites:
        return MatchResult(kind, name, sites, False, "")
    note = f"matched nothing{_nearest(selection, outer)}"
    if any(":" in pattern for pattern in selection.match):
        note += '; in a config, ops are chosen by the key op, as in match = "block" with op = "*"'
    return MatchResult(kind, name, [], True, note)


def _enclosing(known: ListedSite) -> str | None:
    """The site that contains this op site, or None if it is not an op. An op's type is its name."""
    rest, _, ordinal = known.site.rpartition("#")
    is_op = ordinal.isdecimal() and rest.endswith(f":{known.type}")
    return rest.removesuffix(f":{known.type}") if is_op else None


def _nearest(selection: Selection, known: Sequence[ListedSite]) -> str:
    known = known[:5000]
    tries = (
        ((*selection.type, *selection.op), {k.type for k in known}),
        (map(str, selection.source), {k.source.rpartition("/")[2] for k in known}),
    )
    names = [k.site for k in known]
    offers = [near for pattern in selection.match[:8] for near in nearest(pattern, names)]
    offers += (
        near
        for patterns, words in tries
        for pattern in list(patterns)[:8]
        for near in difflib.get_close_matches(pattern[:200], words, n=3, cutoff=0.5)
    )
    return f"; nearest: {', '.join(list(dict.fromkeys(offers))[:5])}" if offers else ""
