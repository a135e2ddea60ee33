"""The way to the agent: the bounded outbox, the encoding of batches, and the gRPC stream."""
