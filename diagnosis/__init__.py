"""What can go wrong in a run, with a folder for each trouble. The training process and the agent
both load it, so that a rule and `debug-agent why` give the same answer. Start at `finding`."""
