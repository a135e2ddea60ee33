"""From a TOML file to a plan. `loader` is the one way in, for `start`, `check` and reload alike;
`schema` lists the keys; `plan` turns them into what adapters receive."""
