"""Rules, judged in the training process. `judge` gathers each step's `evidence`, asks `conditions`,
and has `responses` carried out; `stall` and `stop` watch the clock."""
