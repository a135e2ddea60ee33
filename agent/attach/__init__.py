"""`debug-agent attach`: starts recording in a Python process that was launched without debug-agent.
If the process is too stuck to respond, its stacks are read from outside."""
