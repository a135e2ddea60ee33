"""The events of training, each hooked once, and what is recorded at them: the loss, learning rates,
weights and gradients. `stacks` gets the same events from libraries that shard a model."""
