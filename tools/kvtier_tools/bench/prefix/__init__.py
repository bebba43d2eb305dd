"""`kvtier bench prefix`: time to first token from each tier."""
