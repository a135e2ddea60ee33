"""The torch_xla adapter: probes on lazy tensors, HLO names, `[explain]`, and `export_stablehlo`.
It builds on the PyTorch adapter, and reads its results after the program's own graphs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from debug_agent.adapters.torch_xla.export.program import export_stablehlo

__all__ = ["export_stablehlo"]


def __getattr__(name: str) -> Any:
    """A training process has no use for torch_xla's exporter, which is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from debug_agent.adapters.torch_xla.export.program import export_stablehlo

    return export_stablehlo
