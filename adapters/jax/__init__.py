"""JAX. Tracing leaves taps in a jaxpr (`taps`, `modules`); lowering names and chains them
(`survey` to `emit`); each launch gets its gates as an argument (`tickets`, `delivery`)."""

from debug_agent.adapters.jax.api import instrument

__all__ = ["instrument"]
