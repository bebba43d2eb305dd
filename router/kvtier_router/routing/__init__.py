"""The choice of a worker for each request. docs/internals/routing.md has the rule."""
