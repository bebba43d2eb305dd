"""`kvtier bench replay`: a trace against a live cluster."""
