"""The values that a config's keys, and so a plan's fields, may have."""

from debug_agent.protos import summary

ACTIONS = ("name", "trace", "stats", "checksum", "dump", "print", "call", "histogram")
TENSORS = (
    *("input", "output", "grad"),
    *("weight", "weight_grad", "optimizer_state", "update", "buffer"),
    *("unclipped_grad", "attention_logits", "unit_peaks"),
)
STEP_SOURCES = ("user", "optimizer", "sync", "model")
"""Highest priority first."""

RESPONSES = ("log", "dump", "enable", "webhook", "stop", "replay")
STATISTICS = tuple(summary.SELECTABLE)
