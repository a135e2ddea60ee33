"""The rule `training_loop`: mistakes that raise no error. `checks` runs the other files' checks."""
