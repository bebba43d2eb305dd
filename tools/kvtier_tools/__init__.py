"""The `kvtier` command, its demo and its benchmarks. Private: no Python name here is a stable interface."""
