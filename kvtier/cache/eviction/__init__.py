"""Which block a full tier gives up. docs/internals/eviction.md has the design."""
