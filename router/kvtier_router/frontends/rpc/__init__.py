"""The gRPC port: what a call must pass before its message is read, and the bounds on its connections."""
