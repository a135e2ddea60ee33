"""Replicas of a weight that have come to differ between ranks."""
