"""Names sites by JAX's name stack.

A module pushes only its path from its parent. JAX reuses the trace of a nested `jit` or `remat`
wherever it is called, so only the finished program can say whose child a module is.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from debug_agent.adapters.jax.compat import NameStack, Scope
from debug_agent.adapters.sdk import ROOT


class Segment(str):
    """A name that we push on the name stack. HLO metadata and profiles show its text."""

    kind: str
    """function, module, scope, or hidden."""
    path: str
    above: int | None
    """How many modules up `path` starts; None for an outermost module."""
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
class ScopeEntry:
    """One entry into a function, module or named scope: the same object forward and backward."""

    kind: str = ""
    path: str = ""
    type: str = ""
    source: str = ""
    parent: "ScopeEntry | None" = None
    scope: Scope | None = None
    children: dict[int, "ScopeEntry"] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path or ROOT

    def chain(self) -> list["ScopeEntry"]:
        """Outermost first."""
        return [] if self.parent is None else [*self.parent.chain(), self]

    def enter(self, scope: Scope) -> "ScopeEntry":
        # Transposing `remat` or a custom derivative repeats the scopes that are already open.
        for entry in self.chain():
            if entry.scope is scope:
                return entry
        if id(scope) not in self.children:
            described = self._describe(scope.name)
            if described is None:
                return self
            self.children[id(scope)] = ScopeEntry(*described, parent=self, scope=scope)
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
        modules = [entry for entry in reversed(self.chain()) if entry.kind == "module"]
        if not modules:
            path = text.path
        elif text.above is None:
            path = _join(modules[0].path, text.path or text.type)
        else:
            path = _join(modules[min(text.above, len(modules) - 1)].path, text.path)
        return "module", path, text.type, text.source


class Position(NamedTuple):
    """The scope and the phase that an equation belongs to."""

    entry: ScopeEntry
    phase: str = "forward"
    forward_depth: int = 0
    """In the backward pass: how many of the open scopes were entered before the transpose."""

    def advance(self, stack: NameStack) -> "Position":
        entry, phase, forward_depth = self
        for element in stack.stack:
            if not isinstance(element, Scope):
                if element.name == "transpose" and phase == "forward":
                    phase, forward_depth = "backward", len(entry.chain())
            elif element.name == "rematted_computation":
                phase = "recompute"
            else:
                entry = entry.enter(element)
        return Position(entry, phase, forward_depth)


def is_differentiated(stack: NameStack) -> bool:
    """Whether the code runs under `grad` or `jvp`, even in the forward pass."""
    return any(not isinstance(e, Scope) and e.name in ("jvp", "transpose") for e in stack.stack)


def _join(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if outer and inner else outer or inner
