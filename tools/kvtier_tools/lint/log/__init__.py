"""From a log to the prompts in it."""
