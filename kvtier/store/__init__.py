"""The tiers below the device, as a worker's service runs them. They know blocks as opaque bytes."""
