"""Why two prompts diverge, and which fix would let them go on together."""
