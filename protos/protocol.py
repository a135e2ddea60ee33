"""The number that an adapter and an agent must share to talk to each other."""

PROTOCOL = 1
"""Raise it when one side would misread the other. Releases before 0.2.0 send none, read as 0."""


def mismatch(process: int, agent: int) -> str:
    """What both sides say about two different numbers."""
    older = "process" if process < agent else "agent"
    return (
        f"the process speaks protocol {process} and the agent protocol {agent}; "
        f"upgrade the {older}'s debug-agent to the other's version"
    )
