"""Runs a bad launch again, op by op, to find the op that made its NaN or inf."""
