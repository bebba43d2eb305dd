"""The words and values that every process shares: keys, blocks, tiers, costs, errors and text."""
