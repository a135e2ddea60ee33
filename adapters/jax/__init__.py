"""The JAX adapter. A function is traced (`trace`), its jaxpr read (`analyze`) and given the taps
that probes need (`lower`). Launches are followed (`run`), and bad ones run again (`replay`)."""

from debug_agent.adapters.jax.api import instrument

__all__ = ["instrument"]
