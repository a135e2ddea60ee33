"""Wires the parts of an attached process together, and sets the order of things between steps."""

from debug_agent.adapters.core.runtime.wiring import Runtime

__all__ = ["Runtime"]
