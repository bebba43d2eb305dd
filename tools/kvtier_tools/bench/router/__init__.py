"""`kvtier bench router`: a router's CPU time."""
