"""`kvtier worker --engine vllm`: a worker that starts vLLM as its engine."""
