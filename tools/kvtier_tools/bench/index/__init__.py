"""`kvtier bench index`: the router's index at the size of a large fleet."""
