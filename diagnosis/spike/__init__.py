"""A sudden rise of the loss or of a tensor, and what changed just before it."""
