"""The tiers of a vLLM that has no kvtier worker around it."""
