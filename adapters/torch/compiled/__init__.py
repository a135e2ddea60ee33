"""Sites inside torch.compile's graphs: `tracing` marks them as Dynamo traces, the graph calls
`ops`, and `graph_calls` records. Only `support` may be imported before Dynamo is."""
