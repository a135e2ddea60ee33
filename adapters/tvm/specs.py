"""What a built executable says about its own sites, so that any process can load and probe it."""

import hashlib
import json
from typing import Any, Literal, NamedTuple

from debug_agent.adapters.sdk import Site, Sites

# If a VM cannot find these functions, its error shows the name, and so the module to import.
ENTER = "debug_agent.adapters.tvm.enter"
TAP = "debug_agent.adapters.tvm.tap"

FRAMEWORK = "tvm"


class SiteSpec(NamedTuple):
    """Describes a site or, if `op` is set, an op directly inside that site."""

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


class TapSpec(NamedTuple):
    """A tap's first argument. A value for each path follows it, then the computed extras."""

    site_spec: SiteSpec
    edge: Literal["before", "after", "at"]
    paths: tuple[str, ...]
    extras: tuple[tuple[Any, ...], ...] = ()
    """A constant as a tuple of one; an empty tuple for an extra that the graph computes."""

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "TapSpec":
        site_spec, edge, paths, extras = json.loads(text)
        return cls(SiteSpec(*site_spec), edge, tuple(paths), tuple(map(tuple, extras)))


class Manifest(NamedTuple):
    """A function's sites, as passed to the gate at the function's start."""

    function: str
    outermost: bool
    tapped: tuple[SiteSpec, ...]
    untapped: tuple[SiteSpec, ...]

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    def digest(self) -> str:
        return hashlib.sha256(self.encode()).hexdigest()[:16]

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        function, outermost, *groups = json.loads(data)
        tapped, untapped = (tuple(SiteSpec(*site_spec) for site_spec in group) for group in groups)
        return cls(function, outermost, tapped, untapped)
