from debug_agent.agent.cli.output import print_json


def schema() -> None:
    """Print the config file's JSON Schema, for completion and checks in an editor.

    For an editor that uses Taplo, save it as probes.schema.json, and start the config with the line
    `#:schema ./probes.schema.json`. The schema (draft 7) knows keys, types and lower-case words.
    Only `debug-agent check` knows globs, units and how keys depend on each other.
    """
    from debug_agent.agent.config.json_schema import json_schema

    print_json(json_schema(), indent=2)
