"""The tree of module calls and ops behind a function that was imported from PyTorch."""

from typing import NamedTuple

from debug_agent.adapters.tvm.editing import Values
from debug_agent.adapters.tvm.specs import SiteSpec


class ImportedCall(NamedTuple):
    """One call of a module, or one op."""

    site_spec: SiteSpec
    inputs: Values
    outputs: Values
    inside: tuple["ImportedCall", ...] = ()
    frames: tuple[tuple[str, int], ...] = ()
    """An op's stack, outermost first."""

    def ops(self) -> list["ImportedCall"]:
        return [self] if self.site_spec.op else [op for inner in self.inside for op in inner.ops()]
