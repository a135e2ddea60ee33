"""Turns what adapters see into readings, dumps, spans, events and callbacks; counts drops."""
