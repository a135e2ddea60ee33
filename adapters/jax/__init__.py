"""The JAX adapter. Tracing leaves taps in the jaxpr (`taps`, `modules`), `compiler` rewrites them
at lowering, and a hidden argument switches them on or off at each launch (`gate_vectors`)."""

from debug_agent.adapters.jax.api import instrument

__all__ = ["instrument"]
