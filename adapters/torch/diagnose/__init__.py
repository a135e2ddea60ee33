"""Looks for trouble in training: `sentinel` checks each step for NaN, `replay` finds the op behind
one, and `loop` finds mistakes that raise no error."""
