"""The store on disk, as docs/store.md describes it. `writer` is the agent's side, `reader`
everyone else's; `layout` and `schemas` are what they share."""
