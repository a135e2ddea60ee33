"""A run that makes no progress, and the rank that holds up the others."""
