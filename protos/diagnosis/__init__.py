"""Pure functions from readings to a fault. Rules in the training process and `debug-agent why`
both call them, so that the two give the same answer."""
