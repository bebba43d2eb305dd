"""`kvtier bench decode`: the speed of decoding."""
