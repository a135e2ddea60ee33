"""The ways to find the op that made a NaN or inf. `graph` reads what autograd has saved, and
`modules` runs a model's call again, on the CPU in a child process from `forks`."""
