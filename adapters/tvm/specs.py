"""What a built executable says about its own sites, so that any process can load and probe it."""

import hashlib
import json
from typing import Any, Literal, NamedTuple

from debug_agent.adapters.core.sites import Site, Sites

# A VM that cannot find one of these names it in its error, and so names the module to import.
ENTER = "debug_agent.adapters.tvm.enter"
TAP = "debug_agent.adapters.tvm.tap"

FRAMEWORK = "tvm"


class Place(NamedTuple):
    """A site; with `op`, an op directly inside it."""

    name: str
    type: str
    source: str
    op: str = ""
    ordinal: int = 0
    op_source: str = ""

    def declare(self, sites: Sites) -> Site:
        site = sites.declare(self.name, FRAMEWORK, self.type, self.source)
        if not self.op:
            return site
        return sites.declare_op(site, FRAMEWORK, self.op, self.ordinal, self.op_source)


class Spec(NamedTuple):
    """A tap's first argument. A value for each path follows it, then the computed extras."""

    place: Place
    edge: Literal["before", "after", "at"]
    paths: tuple[str, ...]
    extras: tuple[tuple[Any, ...], ...] = ()
    """A constant as a tuple of one; an empty tuple for an extra that the graph computes."""

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Spec":
        place, edge, paths, extras = json.loads(text)
        return cls(Place(*place), edge, tuple(paths), tuple(map(tuple, extras)))


class Manifest(NamedTuple):
    """What the gate at the start of a function is told."""

    function: str
    outermost: bool
    tapped: tuple[Place, ...]
    untapped: tuple[Place, ...]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()[:16]

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        function, outermost, *groups = json.loads(data)
        tapped, untapped = (tuple(Place(*place) for place in group) for group in groups)
        return cls(function, outermost, tapped, untapped)
