"""Sites inside torch.compile's graphs. `tracing` marks them while Dynamo traces, `ops` is what a
graph then calls, and `runs` records. Only `support` may be imported before Dynamo is."""
