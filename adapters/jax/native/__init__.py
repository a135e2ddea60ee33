"""The C++ XLA FFI handlers, which measure tensors on the CPU backend's own threads.
`_handler` is missing from a build that did not find jaxlib's headers."""
