"""The connector in each of vLLM's ranks, which copies the bytes."""
