"""The store on disk, as docs/store.md describes it. The agent writes it through `writer`, and all
else reads it through `reader`; `layout` and `schemas` define the format for both."""
