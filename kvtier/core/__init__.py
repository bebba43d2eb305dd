"""The words and values that every process shares: keys, blocks, tiers, costs. No I/O."""
