"""What runs in a worker's disk process: LMDB, its writers and its readers."""
