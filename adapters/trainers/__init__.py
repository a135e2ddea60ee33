"""Hugging Face Trainer and Lightning: a callback of each kind makes our step numbers theirs.
`steps` holds what they share; the PyTorch adapter does the probing."""
