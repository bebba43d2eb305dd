"""The commands of `kvtier bench`."""
