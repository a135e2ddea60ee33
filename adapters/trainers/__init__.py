"""Callbacks for Hugging Face Trainer and Lightning that make our step equal their `global_step`.
`steps` holds what they share; the PyTorch adapter does the probing."""
