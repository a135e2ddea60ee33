"""Time that a run loses, such as to a rank that is slower than the others."""
