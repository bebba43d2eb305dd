"""`kvtier bench peer`: blocks from one worker to another."""
