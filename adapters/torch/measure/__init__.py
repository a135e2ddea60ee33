"""Reads tensors and their shards, on the host or with a device's stock ops."""
