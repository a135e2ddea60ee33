"""Makes Inductor treat our taps as their tags and effects say. Both patches use private APIs.

Inductor lowers ops with effects through `with_effects`, which has two faults. It overlooks the tag
`cudagraph_unsafe`. And it files each op's dependency on the previous op under a name that the
scheduler never looks up, so taps can be reordered. Releases without the patched APIs have neither.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from debug_agent.adapters.sdk import Guard, ImportWatcher, Patches

_GRAPH, _UTILS = "torch._inductor.graph", "torch._inductor.utils"
_guard = Guard()


def install() -> None:
    """Never undone, since a backward graph may be compiled after `detach`."""

    def imported(_name: str) -> None:
        watcher.stop()
        with _guard:
            patches, utils = Patches(), sys.modules[_UTILS]
            patches.wrap(sys.modules[_GRAPH].GraphLowering, "register_operation", _keep_order)
            if hasattr(utils, "is_cudagraph_unsafe_fx_node"):
                patches.wrap(utils, "is_cudagraph_unsafe_fx_node", _is_unsafe)

    watcher = ImportWatcher([_GRAPH], imported)
    watcher.start()


def _is_ours(op: object) -> bool:
    return getattr(op, "namespace", None) == "debug_agent"


def _is_unsafe(original: Callable[[fx.Node], bool], node: fx.Node) -> bool:
    with _guard:
        ours: list[Any] = [argument for argument in node.args[:2] if _is_ours(argument)]
        if ours and torch.Tag.cudagraph_unsafe in ours[0].tags:
            return True
    return original(node)


def _keep_order(original: Callable[[Any, Any], str], graph: Any, operation: Any) -> str:
    name = original(graph, operation)
    with _guard:
        is_tap = _is_ours(getattr(operation, "op_overload", None))
        if is_tap and hasattr(graph, "additional_star_deps"):
            if (previous := vars(graph).get("debug_agent_last_tap")) is not None:
                graph.additional_buffer_deps[name].add(previous.get_name())
            graph.debug_agent_last_tap = operation
    return name
