"""`DebugPass`: a pass that lists an fx graph and leaves it as it is."""

import os
import re
import sys
from pathlib import Path

from torch import fx
from torch.export import ExportedProgram
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from debug_agent.adapters.sdk import ListingOptions
from debug_agent.adapters.torch.graphs.listing import graph_module_of, list_graph


class DebugPass(PassBase):
    """Lists each node with its target and arguments, then how often each op occurs.

    Args:
        msg: A heading, to tell the listings of a pipeline apart.
        enable_debug_pass: If false, the pass does nothing.
        show_src: Add each node's module, and its innermost source line outside PyTorch.
        show_full_path: Give each source file's whole path.
        show_all_frames: Give every frame of the stack trace, outermost first.
        path_filter: Keep only the frames whose path holds a match of this regular expression.
        show_spec: Add the dtype and shape of each node's result.
        log_filename: Append to this file instead of printing.
    """

    def __init__(
        self,
        msg: str = "",
        enable_debug_pass: bool = True,
        show_src: bool = False,
        show_full_path: bool = False,
        show_all_frames: bool = False,
        path_filter: str | None = None,
        show_spec: bool = False,
        log_filename: str | os.PathLike[str] | None = None,
    ) -> None:
        for name, text in (("msg", msg), ("path_filter", path_filter or "")):
            if not isinstance(text, str):
                raise TypeError(f"{name} must be a string, not a {type(text).__name__}")
        try:
            re.compile(path_filter or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"path_filter is not a regular expression: {error}; see re.escape"
            ) from None
        self.__name__ = type(self).__name__  # pass managers name a pass by it
        self._enabled = enable_debug_pass
        self._log = None if log_filename is None else Path(log_filename)
        self._options = ListingOptions(
            "", msg, show_src, show_full_path, show_all_frames, path_filter or "", show_spec
        )

    def __call__(self, graph_module: fx.GraphModule | ExportedProgram) -> PassResult:
        return self.call(graph_module)

    def call(self, graph_module: fx.GraphModule | ExportedProgram) -> PassResult:
        """The result's `graph_module` is the argument itself."""
        graph_module_of(graph_module)
        if self._enabled:
            self._write(self.listing(graph_module))
        return PassResult(graph_module, False)  # type: ignore[arg-type]

    def listing(self, graph_module: fx.GraphModule | ExportedProgram) -> str:
        return list_graph(graph_module_of(graph_module), self._options)

    def _write(self, listing: str) -> None:
        if self._log is None:
            encoding = sys.stdout.encoding or "utf-8"
            print(listing.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
            return
        with self._log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(listing)
