"""Finds the first tensor on which ranks that should agree do not."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from debug_agent.agent.config.rules import Rule
from debug_agent.agent.config.units import covers
from debug_agent.agent.daemon.cluster.fingerprints import Key, RankFingerprints
from debug_agent.protos.summary import LAYOUT, MEASURED, Summary


class Drift(NamedTuple):
    key: Key
    ranks: list[int]
    """The ranks that differ from the majority, or all ranks if there is no majority."""
    compared: list[int]
    difference: float


def first_drift(sheets: Iterable[RankFingerprints], rule: Rule) -> Drift | None:
    """The first tensor that differs between ranks, in the order in which they sent them."""
    alike: defaultdict[tuple[tuple[Key, ...], bytes], set[int]] = defaultdict(set)
    for sheet in sheets:
        alike[sheet.keys, sheet.summaries].add(sheet.stamp.origin.rank)
    if len(alike) == 1 and len(set(keys := next(iter(alike))[0])) == len(keys):
        return None
    seen: defaultdict[Key, defaultdict[bytes, set[int]]] = defaultdict(lambda: defaultdict(set))
    for (keys, summaries), ranks in alike.items():
        for number, key in enumerate(keys):
            seen[key][summaries[number * LAYOUT.size : (number + 1) * LAYOUT.size]] |= ranks
    for key, variants in seen.items():
        for group in (rule.groups or [()]) if len(variants) > 1 else ():
            held = [
                (summary, members)
                for packed, ranks in variants.items()
                if (members := {rank for rank in ranks if covers(group, rank)})
                and (summary := Summary.unpack(packed)).flags & MEASURED
            ]
            if held and (drift := _judge(key, held, rule.tolerance or 0)):
                return drift
    return None


def difference(a: Summary, b: Summary) -> float:
    """The largest relative difference between two tensors' statistics."""
    if (a.nan, a.inf) != (b.nan, b.inf):
        return math.inf
    scale = max(abs(a.min), abs(a.max), abs(b.min), abs(b.max))
    if not scale > 0:  # all zeros, or nothing finite
        return 0.0
    gaps = [abs(x / scale - y / scale) for x, y in zip(a[4:8], b[4:8], strict=True)]
    norm = max(a.l2, b.l2)
    return max(*gaps, abs(a.l2 - b.l2) / norm if 0 < norm < math.inf else 0)


def _judge(key: Key, held: list[tuple[Summary, set[int]]], tolerance: float) -> Drift | None:
    def agree(a: Summary, b: Summary) -> bool:
        return difference(a, b) <= tolerance if tolerance else a.checksum == b.checksum

    # The reference is the most common value. Ties go to the median by L2 norm, to avoid an outlier.
    most = max(len(ranks) for _, ranks in held)
    common = sorted((s for s, ranks in held if len(ranks) == most), key=lambda s: s.l2)
    usual = common[len(common) // 2]
    if not (odd := [(summary, ranks) for summary, ranks in held if not agree(summary, usual)]):
        return None
    everyone = sorted({rank for _, ranks in held for rank in ranks})
    blamed = sorted({rank for _, ranks in odd for rank in ranks})
    gap = max(difference(summary, usual) for summary, _ in odd)
    return Drift(key, blamed if 2 * len(blamed) < len(everyone) else everyone, everyone, gap)
