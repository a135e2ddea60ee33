"""The JAX adapter. A function is traced (`trace`), its jaxpr read (`analyze`) and given the taps
that probes need (`lower`). Its launches are followed (`run`), and a bad one run again (`replay`)."""

from debug_agent.adapters.jax.api import instrument

__all__ = ["instrument"]
