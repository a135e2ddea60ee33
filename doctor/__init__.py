"""The checks behind `debug-agent doctor`. They use the adapters and an agent as any program would,
in a separate process for each framework."""
