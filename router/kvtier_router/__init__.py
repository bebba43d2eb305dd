"""The router: tenants, tokenizing, the index and the choice of worker. Private: no Python name here is stable."""
