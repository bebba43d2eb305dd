"""Hits that end inside a block. A tail is the partial last block of a prompt or of an answer."""
