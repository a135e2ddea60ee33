"""What happens while JAX traces a function: taps and marks are left in its jaxpr, and modules
are named on the name stack."""
