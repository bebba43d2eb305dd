"""Why a request missed, and which workers the router compared for it. docs/using/misses.md has the rules."""
