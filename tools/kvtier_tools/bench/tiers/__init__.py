"""`kvtier bench tiers`: each tier beside its hardware."""
