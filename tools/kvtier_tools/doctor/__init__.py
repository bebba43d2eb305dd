"""`kvtier doctor`: whether this machine can run a worker, how fast, and from which prefix length each tier pays."""
