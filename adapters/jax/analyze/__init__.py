"""Reads a finished jaxpr: its scopes, weights, gradients, loss, attention and shards."""
