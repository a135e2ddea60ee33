"""Tools that know nothing of probes: the guard, the patcher, threads, imports and nested values."""
