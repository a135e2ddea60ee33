"""Runs the rules: `engine` shows each step's readings to the conditions in diagnosis/, and
`responses` carries out a rule's `then`."""
