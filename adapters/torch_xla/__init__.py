"""The torch_xla adapter. It builds on the PyTorch one, and reads lazy tensors after their step."""
