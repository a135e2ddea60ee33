from debug_agent.agent.cli.output import print_json


def schema() -> None:
    """Print the config file's JSON Schema, for completion and checks in an editor."""
    from debug_agent.agent.config.json_schema import json_schema

    print_json(json_schema(), indent=2)
