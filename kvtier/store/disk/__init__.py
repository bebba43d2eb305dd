"""The service's side of the disk tier: what is where, and the supervisor of the disk process."""
