"""What the agent and the adapters must agree on: the gRPC contract (wire.proto and its generated
stubs), the layout of rows, each statistic, and where the agent listens."""
