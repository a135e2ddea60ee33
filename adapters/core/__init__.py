"""What every adapter shares: plans, sites, steps, the bounded queue and the link to the agent.
Nothing here imports a framework."""
