"""Coordinates a run's ranks: the step at which an edit or a firing takes effect, and `rank_drift`.
`coordinator` is the entry point. Nodes communicate only through the store (see `board`)."""
