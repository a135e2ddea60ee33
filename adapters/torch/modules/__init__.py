"""A model's modules as sites: their names, their hooks, and the calls that are open."""
