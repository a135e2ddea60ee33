"""The words that a plan may hold."""

ACTIONS = ("name", "trace", "stats", "checksum", "dump", "print", "call")
TENSORS = ("input", "output", "grad", "weight", "weight_grad", "optimizer_state")
STEP_SOURCES = ("user", "optimizer", "sync", "model")
"""Best first."""

CONDITIONS = ("nonfinite", "threshold", "spike", "rank_drift", "stall", "recompiles")
RESPONSES = ("log", "dump", "enable", "webhook", "stop")
STATISTICS = ("min", "max", "absmax", "mean", "std", "l2", "nan", "inf", "zeros")
