"""What is asked of this process: the plan, sites, slots, requests, step and rank."""
