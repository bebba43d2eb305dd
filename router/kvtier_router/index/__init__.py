"""Which blocks each worker holds. docs/internals/router-index.md has the design."""
