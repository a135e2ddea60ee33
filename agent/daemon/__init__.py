"""The running agent. `server` puts it together: `reload` follows the config, `service` talks to
adapters and commands, `ingest` takes records to the store, and `cluster` keeps ranks in step."""
