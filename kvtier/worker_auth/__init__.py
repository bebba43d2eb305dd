"""How a worker and its callers prove to each other, over gRPC, that they hold the worker token. It is never sent."""
