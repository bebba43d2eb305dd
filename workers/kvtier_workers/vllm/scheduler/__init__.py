"""The connector in vLLM's scheduler, which decides what to load and save."""
