"""Blocks from and to other workers. These are the decisions; `kvtier.transfer` moves the bytes."""
