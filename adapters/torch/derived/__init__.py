"""Tensors that the program does not keep, and that we compute: attention logits and unit peaks."""
