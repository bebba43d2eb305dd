"""The worker: a gRPC service, an engine and a disk process. Private: no Python name here is a stable interface."""
