"""The service process: gRPC, Watch, and the host and disk tiers. It supervises the other two processes."""
