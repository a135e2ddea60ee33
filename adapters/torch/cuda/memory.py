"""The layout of the device memory that the kernel and the host share. Sizes are in 64-bit words."""

from debug_agent.protos.histogram import VALUE_CELLS

RING_ROWS = 1 << 15
ROW_WORDS = 16
"""A row is a `Summary`, then the two words below. The rest is free for further statistics."""
SUMMARY_WORDS = 10
POSITION_WORD = 10
"""One more than the row's position, counted from the ring's start and never wrapped. The host
ignores a row that lacks the expected position, since the kernel has not written it."""
OUTCOME_WORD = 11
"""0, one of the two below, or the offset in the arena at which the tensor was kept."""
NO_ROOM, NOT_READ = -1, -2

HISTOGRAM_ROWS = 1 << 13
HISTOGRAM_WORDS = VALUE_CELLS
"""Histograms have a ring of their own, with a count for each cell."""

MAX_PROGRAMS = 512
"""How many thread blocks share one tensor."""
MAX_TENSORS = 128
MAX_PARTS = 1024
"""How many tensors, and how many thread blocks, one launch can have."""
PART_WORDS = 8
PARTS_AT = 2 + MAX_TENSORS
SCRATCH_WORDS = PARTS_AT + MAX_PARTS * PART_WORDS
"""Each stream has its own scratch: a word for its latest alarm, a spare one, a count of finished
blocks for each tensor, and each block's result."""

ARENA_HEADER_BYTES = 16
"""Before its copies of bad tensors, the arena says which step owns it, and how full it is."""

GATE_OPEN, GATE_CHECKSUM, GATE_BITS = 1, 2, 2
"""The low bits of a captured tap's gate. The next bits are its row, from the replay's first row."""
GATE_HISTOGRAM_AT = 32
"""The bits from here up say which of the replay's histograms is the tap's, from 1; or are 0."""
