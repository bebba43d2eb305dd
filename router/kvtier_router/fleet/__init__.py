"""The workers that a router knows, and its connections to them."""
