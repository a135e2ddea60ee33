"""Turns the TOML file into a plan. `loader` parses it for `start`, `check` and reloads alike;
`schema` lists the keys; `plan` builds the message that adapters receive."""
