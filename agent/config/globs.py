"""Compiles globs to regular expressions, which are matched against a name with a dot appended.

Every wildcard but the last of its kind sits in an atomic group, so no pattern can backtrack for
longer than the name's length times its own.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from debug_agent.agent.config import braces
from debug_agent.agent.config.braces import Glob
from debug_agent.protos.selectors import Pattern


def site_regex(patterns: Sequence[str]) -> str:
    """`*` stays within one dotted segment; `**` is any number of segments, even none."""
    return _either(_dotted(glob) for glob in braces.expand(patterns))


def flat_regex(patterns: Sequence[str]) -> str:
    """For names in which a dot is like any other character: types and runs."""
    return _either(_segment(glob, ".") for glob in braces.expand(patterns))


def op_regex(patterns: Sequence[str]) -> str:
    """The namespace may be left out: `mm` matches `aten.mm`."""
    return rf"(?:[^.]*\.)?(?:{flat_regex(patterns)})" if patterns else ""


def select(names: Iterable[str], pattern: str) -> list[str]:
    """The site names that match. An op site also matches if the part before its colon does.

    In `SITES:OPS`, a dot in OPS is like any other character, so `:*` is any op.
    """
    whole: list[str] = []
    ops_by_sites: defaultdict[str, list[str]] = defaultdict(list)
    for glob in braces.expand([pattern]):
        if ":" in glob:
            colon = glob.index(":")
            ops_by_sites[_dotted(glob[:colon] or ("*", "*"))] += _op_and_ordinal(glob[colon + 1 :])
            with suppress(ValueError):  # as in ":**". A colon may also be part of a plain name.
                whole.append(_dotted(glob))
        else:
            whole.append(_dotted(glob))
    is_named = _matcher(whole)
    halves = [(_matcher([sites]), _matcher(ops)) for sites, ops in ops_by_sites.items()]

    def matches(name: str) -> bool:
        site, colon, op = name.partition(":")
        if name == pattern or is_named(name) or (colon and is_named(site)):
            return True
        return bool(colon) and any(is_op(op) and is_site(site) for is_site, is_op in halves)

    return list(filter(matches, names))


def regex_size(patterns: Sequence[str], *, sites: bool) -> int:
    """Estimates the length of `site_regex` or `flat_regex`, in a small part of their time."""
    names = braces.names(patterns)
    shortest = braces.split(min(names, key=len, default=""))
    sample = _dotted(shortest) if sites else _segment(shortest, ".")
    return sum(map(len, names)) + len(names) * (len(f"{sample}|") - len(shortest))


def _either(regexes: Iterable[str]) -> str:
    return "|".join(dict.fromkeys(regexes))


def _split(items: Sequence[str], separator: str) -> list[Glob]:
    pieces: list[list[str]] = [[]]
    for item in items:
        if item == separator:
            pieces.append([])
        else:
            pieces[-1].append(item)
    return [tuple(piece) for piece in pieces]


def _around(gap: str, pieces: Sequence[str]) -> str:
    """Joins fixed pieces with a repeated `gap`. The leftmost match of a middle piece is always
    enough, so its group can be atomic."""
    if len(pieces) == 1:
        return pieces[0]
    middle = "".join(f"(?>{gap}*?{piece})" for piece in pieces[1:-1])
    return f"{pieces[0]}{middle}{gap}*{pieces[-1]}"


def _segment(glob: Glob, any_character: str) -> str:
    pieces = ["".join(re.escape(item[-1]) for item in piece) for piece in _split(glob, "*")]
    return _around(any_character, pieces) + r"\."


def _dotted(glob: Glob) -> str:
    segments = []
    for segment in _split(glob, "."):
        if segment != ("*", "*") and ("*", "*") in itertools.pairwise(segment):
            raise ValueError(f"** must stand alone between dots in {''.join(glob)!r}, as in a.**")
        segments.append("**" if segment == ("*", "*") else _segment(segment, "[^.]"))
    return _around(r"(?:[^.]*+\.)", ["".join(piece) for piece in _split(segments, "**")])


def _op_and_ordinal(glob: Glob) -> list[str]:
    """The namespace and the ordinal may be left out: `mm` matches `aten.mm#0`."""
    return [rf"(?:[^.]*\.)?{_segment(op, '.')}" for op in (glob, (*glob, "#", "*"))]


def _matcher(regexes: Iterable[str]) -> Callable[[str], bool]:
    return Pattern(re.compile(_either(regexes), re.DOTALL)).matches


def family(name: str) -> str:
    """A pattern for the same site in every layer: `h.3.mlp` gives `h.*.mlp`."""
    return re.sub(r"(?<![^.])[0-9]+(?![^.])", "*", re.sub(r"[\\{}*]", r"\\\g<0>", name))
