"""The command line of `kvtier bench`."""
