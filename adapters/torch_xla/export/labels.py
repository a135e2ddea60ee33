"""The label of an fx node: its origin as JSON, which becomes the location of its ops."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from debug_agent.adapters.torch.graphs.origins import origin_of

# torch_xla's conversion to StableHLO uses the text between these markers as the op's location.
_BEGIN, _END = "<XLA_MLIR_DEBUGINFO_BEGIN>", "<XLA_MLIR_DEBUGINFO_END>"
_MAX_DEPTH = 16


class Labels:
    """Labels decomposed nodes from their ancestors in `graph`: decomposing drops custom `meta`."""

    def __init__(self, graph: fx.Graph, meta_keys: Sequence[str]) -> None:
        self._graph = graph
        self._nodes = {node.name: node for node in graph.nodes}
        self._meta_keys = meta_keys

    def of(self, node: fx.Node) -> str:
        exported = self._ancestor(node.meta.get("from_node") or ()) or node
        own, inherited = origin_of(node)._asdict(), origin_of(exported)._asdict()
        origin: dict[str, Any] = {key: inherited[key] or own[key] for key in own}
        target = exported.target
        origin |= {
            "aten": own["aten"] or inherited["aten"],
            "node": exported.name,
            "target": str(target) if hasattr(target, "overloadpacket") else _name(target),
        }
        if self._meta_keys:
            meta = node.meta | exported.meta
            origin["meta"] = {key: _plain(meta[key]) for key in self._meta_keys if key in meta}
        text = json.dumps(origin).replace("<XLA_", "\\u003cXLA_")
        return _BEGIN + text + _END

    def _ancestor(self, sources: Iterable[Any]) -> fx.Node | None:
        for source in sources:
            if source.graph_id == id(self._graph) and source.name in self._nodes:
                found: fx.Node = self._nodes[source.name]
                return found
            if (earlier := self._ancestor(source.from_node)) is not None:
                return earlier
        return None


def _name(target: object) -> str:
    return str(getattr(target, "__name__", target))


def _plain(value: object, depth: int = 0) -> object:
    """What JSON cannot hold becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_plain(item, depth + 1) for item in value]
    return str(value)
