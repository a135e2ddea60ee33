"""Runs torch_xla's export with an interpreter that labels what each fx node traces."""

import dataclasses
import json
import os
import threading
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch_xla import stablehlo

from debug_agent.adapters.sdk import Guard, is_from_signal_handler, leaves
from debug_agent.adapters.torch.graphs.record import record_graph
from debug_agent.adapters.torch_xla import compat
from debug_agent.adapters.torch_xla.export.bytecode import read_module
from debug_agent.adapters.torch_xla.export.labels import Labels
from debug_agent.adapters.torch_xla.export.text import Origin, locate

ORIGINS_FILE = "origins.json"

_exporting = threading.Lock()  # the export works through process-wide settings


class LocatedProgram(stablehlo.StableHLOGraphModule):  # type: ignore[misc]
    """torch_xla's program, with `origins`: for each op, by `function/%result`, its origin."""

    def __init__(self, bundle: Any, origins: dict[str, Origin] | None = None) -> None:
        super().__init__(bundle)
        self.origins = origins or {}

    def save(self, directory_path: str | os.PathLike[str], options: Any = None) -> None:
        super().save(directory_path, options)
        Path(directory_path, ORIGINS_FILE).write_text(json.dumps(self.origins, indent=1) + "\n")

    @classmethod
    def load(cls, directory_path: str | os.PathLike[str]) -> "LocatedProgram":
        program: LocatedProgram = super().load(directory_path)
        program.origins = json.loads(Path(directory_path, ORIGINS_FILE).read_text())
        return program


def export_stablehlo(
    exported_program: ExportedProgram,
    options: stablehlo.StableHLOExportOptions | None = None,
    meta_keys: Iterable[str] = (),
) -> LocatedProgram:
    """As torch_xla's `exported_program_to_stablehlo`, with each op's origin as its location.

    torch_xla's own limits stay: no keyword inputs, an XLA lowering for every op, and
    `EXPERIMENTAL_XLA_UNBOUNDED_DYNAMISM=1` for dynamic shapes. With `XLA_HLO_DEBUG=1`, the text
    keeps torch_xla's own way of printing locations, which MLIR cannot parse.

    Args:
        exported_program: What `torch.export.export` returns. It is left unchanged.
        options: torch_xla's `StableHLOExportOptions`. `export_node_metadata` is ignored.
        meta_keys: Further keys of `node.meta` to keep, under `meta` in each origin. A value that
            JSON cannot hold becomes text, and a key that no node has gives a warning.

    Returns:
        A `StableHLOGraphModule` with `origins`. `StableHLOGraphModule.load` reads what it saves.
    """
    keys = _checked(exported_program, options, meta_keys)
    options = options or stablehlo.StableHLOExportOptions()
    record_graph(exported_program, "torch_xla")
    try:
        return _export_with_origins(exported_program, options, keys)
    except compat.SIGNS_OF_CHANGE as error:
        if is_from_signal_handler(error):
            raise
        # If the program is at fault, this raises as well.
        plain: LocatedProgram = stablehlo.exported_program_to_stablehlo(exported_program, options)
        plain.__class__, plain.origins = LocatedProgram, {}
        Guard().report(
            f"this version of torch_xla is incompatible, so ops have no origins: {error}"
        )
        return plain


def _export_with_origins(
    exported_program: ExportedProgram, options: stablehlo.StableHLOExportOptions, keys: list[str]
) -> LocatedProgram:
    # The text gives each op its name, and torch_xla's own node labels would replace ours.
    own = dataclasses.replace(options, include_human_readable_text=True, export_node_metadata=False)
    labels = Labels(exported_program.graph, keys)
    with _exporting, ExitStack() as on_failure:
        with compat.exporting_with(partial(_interpreter, labels, on_failure)):
            original = stablehlo.exported_program_to_stablehlo(exported_program, own)
        on_failure.pop_all()
    bundle = compat.bundle_of(original)
    (function,) = bundle.stablehlo_funcs
    text, origins = locate(function.text, read_module(function.bytecode))
    function.text = text if options.include_human_readable_text else None
    return LocatedProgram(bundle, origins)


def _interpreter(labels: Labels, on_failure: ExitStack, decomposed: ExportedProgram) -> type:
    mutated_inputs = len(decomposed.graph_signature.user_inputs_to_mutate)

    class Labelling(stablehlo.XLAExportInterpreter):  # type: ignore[misc]
        def run(self, *args: Any, **kwargs: Any) -> Any:
            # The export has just synced. Its own ops, if left pending, would break the next sync.
            on_failure.callback(compat.discard_pending_ops)
            # With the flag on, some ops open a scope as they are traced, which hides a label.
            compat.keep_metadata(False)
            results = super().run(*args, **kwargs)
            compat.keep_metadata(True)
            # torch_xla leaves out the new values of buffers, but not those of mutated inputs,
            # and then cannot call its own program.
            return results[mutated_inputs:]

        def run_node(self, node: fx.Node) -> Any:
            label = labels.of(node) if node.op == "call_function" else ""
            result = super().run_node(node)
            if label:
                # A node that returns an input, such as `getitem`, must not relabel that input.
                given = _lazy([self.env[source] for source in node.all_input_nodes])
                earlier = set(map(compat.node_of, given))
                for tensor in _lazy(result):
                    if compat.node_of(tensor) not in earlier:
                        compat.label(tensor, label)
            return result

    return Labelling


def _lazy(value: object) -> list[Tensor]:
    return [tensor for _, tensor in leaves(value, Tensor) if compat.is_lazy(tensor)]


def _checked(program: object, options: object, meta_keys: Iterable[str]) -> list[str]:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"export_stablehlo cannot export a {type(program).__name__}; pass the result of "
            "torch.export.export(model, inputs)"
        )
    if not isinstance(options, stablehlo.StableHLOExportOptions | None):
        raise TypeError(
            f"options is a {type(options).__name__}; pass a "
            "torch_xla.stablehlo.StableHLOExportOptions, or None"
        )
    is_collection = isinstance(meta_keys, Iterable) and not isinstance(meta_keys, str)
    keys = list(meta_keys) if is_collection else []
    if not is_collection or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"meta_keys is {meta_keys!r}; pass a list of strings, such as ['custom']")
    known = {key for node in program.graph.nodes for key in node.meta}
    if absent := [key for key in keys if key not in known | {"original_aten", "from_node"}]:
        warnings.warn(
            f"no node of the exported program has the meta key {absent[0]!r}; "
            f"they have {', '.join(sorted(map(str, known)))}",
            stacklevel=3,
        )
    return keys
