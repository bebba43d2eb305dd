"""Why a request missed, and what the router weighed for it. docs/using/misses.md has the rules."""
