"""Analyses that read a store: `why`, `diff`, statistics over time (`series`), and exports to
Perfetto (`timeline`) and TensorBoard. They return values; `cli` and `ui` display them."""
