"""From a model's tokens to a message: its thought, its text and its calls."""
