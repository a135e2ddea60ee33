"""Remembers the modules and lines behind what `from_exported_program` makes.

The importer drops this information, and Relax has no metadata that survives passes. Variables do
survive, so we keep a side table by variable, and leave the IRModule exactly as TVM made it.
"""

from collections import deque
from typing import Any

from tvm import relax

from debug_agent.adapters.sdk import Guard, ImportWatcher, Patches
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.editing import bindings_of
from debug_agent.adapters.tvm.imported import ImportedCall

MAX_IMPORTS = 64


class Origins:
    """Outlives any runtime, since a model may be imported before `attach`."""

    def __init__(self) -> None:
        # Each call holds its variables, so no other variable can reuse their addresses.
        self._imports: deque[tuple[frozenset[int], ImportedCall]] = deque(maxlen=MAX_IMPORTS)

    def start(self) -> None:
        ImportWatcher([compat.TORCH_IMPORTER], self._wrap_importer).start()

    def of(self, body: relax.SeqExpr) -> ImportedCall | None:
        """The outermost module's call, if this code was imported from PyTorch."""
        bound = {compat.identity(binding.var) for binding in bindings_of(body)}
        return next((root for made, root in self._imports if not made.isdisjoint(bound)), None)

    def _wrap_importer(self, _module: str) -> None:
        with Guard():
            Patches(compat.note_fault).wrap(*compat.torch_importer(), self._import)

    def _import(
        self, original: Any, importer: Any, exported_program: Any, *args: Any, **kwargs: Any
    ) -> Any:
        mod = original(importer, exported_program, *args, **kwargs)
        with Guard():
            self._note(exported_program, compat.imported_values(importer))
        return mod

    def _note(self, program: Any, values: dict[Any, Any]) -> None:
        from debug_agent.adapters.tvm.exported import trace_program  # it imports torch

        root = trace_program(program, values)
        made = frozenset(compat.identity(value) for op in root.ops() for _, value in op.outputs)
        self._imports.appendleft((made, root))


origins = Origins()
