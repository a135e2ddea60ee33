"""What every adapter shares; nothing here imports a framework. Imports go one way:
session -> runtime -> rules -> record -> transport -> model -> base."""
