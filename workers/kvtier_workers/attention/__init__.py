"""Attention over the paged device pool: one backend for each kind of device, and a reference for both."""
