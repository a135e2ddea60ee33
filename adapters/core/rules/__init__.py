"""Runs the rules: `engine` shows each step's readings to the conditions in protos/rules, and
`responses` carries out a rule's `then`."""
