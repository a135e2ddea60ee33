"""Chooses the taps that a program needs, and lowers them to custom calls or plain reductions."""
