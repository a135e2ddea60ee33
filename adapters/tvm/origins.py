"""Remembers the modules and lines behind what `from_exported_program` makes.

The importer drops them, and Relax has no place for them that passes keep. Passes do keep variables,
so we note them by variable, and leave the IRModule exactly as TVM made it.
"""

import functools
import sys
from collections import deque
from typing import Any, NamedTuple

from tvm import relax

from debug_agent.adapters.core.guard import Guard
from debug_agent.adapters.core.imports import ImportWatcher
from debug_agent.adapters.tvm import compat
from debug_agent.adapters.tvm.specs import Place
from debug_agent.adapters.tvm.weave import Values, bindings_of

MAX_IMPORTS = 64


class Visit(NamedTuple):
    """One call of a module, or one op."""

    place: Place
    inputs: Values
    outputs: Values
    inside: tuple["Visit", ...] = ()
    frames: tuple[tuple[str, int], ...] = ()
    """An op's stack, outermost first."""

    def ops(self) -> list["Visit"]:
        return [self] if self.place.op else [op for inner in self.inside for op in inner.ops()]


class Origins:
    """It outlives any runtime, since a model may be imported before `attach`."""

    def __init__(self) -> None:
        # Each visit holds its variables, so no other variable can take their addresses.
        self._imports: deque[tuple[frozenset[int], Visit]] = deque(maxlen=MAX_IMPORTS)

    def start(self) -> None:
        ImportWatcher([compat.TORCH_IMPORTER], self._wrap_importer).start()

    def of(self, body: relax.SeqExpr) -> Visit | None:
        """The outermost module's visit, if this code was imported from PyTorch."""
        bound = {compat.identity(binding.var) for binding in bindings_of(body)}
        return next((root for made, root in self._imports if not made.isdisjoint(bound)), None)

    def _wrap_importer(self, module: str) -> None:
        with Guard():
            importer_type = sys.modules[module].ExportedProgramImporter
            original = importer_type.from_exported_program

            @functools.wraps(original)
            def noting(importer: Any, exported_program: Any, *args: Any, **kwargs: Any) -> Any:
                mod = original(importer, exported_program, *args, **kwargs)
                with Guard():
                    self._note(exported_program, importer.env)
                return mod

            importer_type.from_exported_program = noting

    def _note(self, program: Any, values: dict[Any, Any]) -> None:
        from debug_agent.adapters.tvm.exported import trace_program  # it imports torch

        root = trace_program(program, values)
        made = frozenset(compat.identity(value) for op in root.ops() for _, value in op.outputs)
        self._imports.appendleft((made, root))


origins = Origins()
