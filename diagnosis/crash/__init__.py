"""A process that raised or was killed, and which of several ranks died first."""
