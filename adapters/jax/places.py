"""Names sites by JAX's name stack.

A module pushes only its path from its parent. JAX reuses the trace of a nested `jit` or `remat`
wherever it is called, so only the finished program can say whose child a module is.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from debug_agent.adapters.core.sites import ROOT
from debug_agent.adapters.jax.compat import NameStack, Scope


class Segment(str):
    """An entry of ours in the name stack. Its text is what HLO metadata and profiles show."""

    kind: str
    """function, module, scope, or hidden."""
    path: str
    above: int | None
    """How many modules up the one is that `path` starts from; None for an outermost module."""
    type: str
    source: str

    def __new__(
        cls,
        text: str,
        kind: str = "hidden",
        path: str = "",
        above: int | None = None,
        type: str = "",
        source: str = "",
    ) -> Self:
        self = super().__new__(cls, text)
        self.kind, self.path, self.above, self.type, self.source = kind, path, above, type, source
        return self


@dataclass(eq=False)
class Place:
    """One entry into a function, module or named scope: the same object forward and backward."""

    kind: str = ""
    path: str = ""
    type: str = ""
    source: str = ""
    parent: "Place | None" = None
    scope: Scope | None = None
    children: dict[int, "Place"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path or ROOT

    def chain(self) -> list["Place"]:
        """Outermost first."""
        return [] if self.parent is None else [*self.parent.chain(), self]

    def enter(self, scope: Scope) -> "Place":
        # Transposing `remat` or a custom derivative repeats the scopes that are already open.
        for place in self.chain():
            if place.scope is scope:
                return place
        if id(scope) not in self.children:
            described = self._describe(scope.name)
            if described is None:
                return self
            self.children[id(scope)] = Place(*described, parent=self, scope=scope)
        return self.children[id(scope)]

    def _describe(self, text: str) -> tuple[str, str, str, str] | None:
        if not isinstance(text, Segment):
            # `einsum` and Equinox open scopes of their own.
            if self.parent is None or "->" in text or "," in text or text.startswith("eqx."):
                return None
            return "scope", _join(self.path, text.replace("/", ".")), "scope", ""
        if text.kind == "function" and self.parent is None:
            return "function", "", "function", text.source
        if text.kind == "scope" and self.parent is not None:  # `adapters.scope` has its full name
            return "scope", str(text), "scope", text.source
        if text.kind != "module":
            return None
        modules = [place for place in reversed(self.chain()) if place.kind == "module"]
        if not modules:
            path = text.path
        elif text.above is None:
            path = _join(modules[0].path, text.path or text.type)
        else:
            path = _join(modules[min(text.above, len(modules) - 1)].path, text.path)
        return "module", path, text.type, text.source


class Position(NamedTuple):
    """Where an equation stands."""

    place: Place
    phase: str = "forward"
    turned: int = 0
    """Going backward: how many of the open places were entered before the transposition."""

    def advance(self, stack: NameStack) -> "Position":
        place, phase, turned = self
        for entry in stack.stack:
            if not isinstance(entry, Scope):
                if entry.name == "transpose" and phase == "forward":
                    phase, turned = "backward", len(place.chain())
            elif entry.name == "rematted_computation":
                phase = "recompute"
            else:
                place = place.enter(entry)
        return Position(place, phase, turned)


def _join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner
