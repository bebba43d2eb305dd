"""From a checkpoint to a model in memory, with its adapters and tokenizer."""
