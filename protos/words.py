"""The name that `enums` had in release 0.1.0."""

from debug_agent.protos.enums import *  # noqa: F403
