"""Decides which tensor of the first model corresponds to which tensor of the second."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from debug_agent.agent.analysis.diff.sides import TensorId
from debug_agent.agent.errors import AgentError

_TOKEN = re.compile(r"\\.|\*\*|.", re.DOTALL)
_WILDCARDS = {"*": "([^.:]*)", "**": "(.*)"}

Shapes = Mapping[TensorId, list[int]]
"""A side's recorded tensors with their shapes, as `Side.slots` returns them."""


class Renaming:
    """`FROM=TO` replaces the leading segments of a name; wildcards carry their text over."""

    def __init__(self, text: str) -> None:
        tokens: list[str] = _TOKEN.findall(text)
        if tokens.count("=") != 1 or len(tokens) == 1:
            raise AgentError(f"bad --map {text!r}: write FROM=TO, such as 'layers.*=block_*'")
        old, self._new = tokens[: tokens.index("=")], tokens[tokens.index("=") + 1 :]
        if sum(t in _WILDCARDS for t in self._new) > sum(t in _WILDCARDS for t in old):
            raise AgentError(f"bad --map {text!r}: it has more wildcards after the = than before")
        regex = "".join(_WILDCARDS.get(token) or re.escape(token[-1]) for token in old)
        self._old = re.compile(regex + r"(?=[.:]|\Z)" if old else "(?!<root>)", re.DOTALL)

    def apply(self, name: str) -> str | None:
        if (found := self._old.match(name)) is None:
            return None
        carried = iter(found.groups())
        new = "".join(next(carried) if token in _WILDCARDS else token[-1] for token in self._new)
        rest = name[found.end() :]
        if not found.end():
            return f"{new}.{rest}"
        if not new:
            return rest[1:] if rest.startswith(".") else f"<root>{rest}"
        return new + rest


def rename(names: Iterable[str], rules: Sequence[str]) -> dict[str, str]:
    """Maps each name to its new name. Each rule applies to the output of the previous rules."""
    renamed = {name: name for name in names}
    for rule in rules:
        apply = Renaming(rule).apply
        changes = {old: new for old, now in renamed.items() if (new := apply(now)) is not None}
        if not changes:
            some = ", ".join(list(renamed.values())[:5])
            raise AgentError(f"--map {rule!r} matches no site of the first run, which has: {some}")
        renamed |= changes
    owners: dict[str, str] = {}
    for old, new in renamed.items():
        if owners.setdefault(new, old) != old:
            raise AgentError(
                f"--map gives both {owners[new]} and {old} the name {new}; narrow the rule, "
                "or leave one of them out with --exclude"
            )
    return renamed


def pair_tensors(a: Shapes, b: Shapes, names: Mapping[str, str]) -> dict[TensorId, TensorId]:
    """Pairs a site's tensors by path or, where frameworks nest differently, by shape and order."""
    groups: defaultdict[tuple[str, str], tuple[list[TensorId], list[TensorId]]]
    groups = defaultdict(lambda: ([], []))
    for slot in a:
        groups[names[slot.site], slot.tensor][0].append(slot)
    for slot in b:
        groups[slot.site, slot.tensor][1].append(slot)
    pairs = {}
    for ours, theirs in groups.values():
        if len(ours) == len(theirs) == 1:
            pairs[ours[0]] = theirs[0]
            continue
        free = {slot.path: slot for slot in theirs}
        pairs |= {slot: free.pop(slot.path) for slot in ours if slot.path in free}
        left = [slot for slot in ours if slot not in pairs]
        for shape in {tuple(a[slot]) for slot in left}:
            these = [slot for slot in left if tuple(a[slot]) == shape]
            those = [slot for slot in free.values() if tuple(b[slot]) == shape]
            # An exported graph's "#0" and "#1" are in no known order, and a wrong guess would
            # report a false difference.
            ordered = not any(slot.path.startswith("#") for slot in these + those)
            if len(these) == len(those) and (ordered or len(these) == 1):
                pairs |= zip(these, those, strict=True)
    return pairs
