"""The running agent. `server` puts it together: `reload` follows the config, `service` talks to
adapters and commands, and `ingest` takes their records to the store."""
