"""The PyTorch adapter: module, `inspect` and op sites, on the host or on an accelerator."""
