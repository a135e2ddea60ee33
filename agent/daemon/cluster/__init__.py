"""What concerns all ranks of a run: the step at which an edit or a firing takes effect, and drift.
`coordinator` is the way in. Nodes share nothing but the store, in which each has a `board` note."""
