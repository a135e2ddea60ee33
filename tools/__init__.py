"""Programs for those who work on debug-agent. None of them is installed with it."""
