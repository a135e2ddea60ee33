"""The words that a plan may hold."""

ACTIONS = ("name", "trace", "stats", "checksum", "dump", "print", "call")
TENSORS = ("input", "output", "grad", "weight", "weight_grad", "optimizer_state")
STEP_SOURCES = ("user", "optimizer", "sync", "model")
"""Best first."""
