"""Reads fx graphs: where each node comes from, and the listings of `DebugPass` and `[graph.*]`.
Nothing here changes a graph."""
