"""The protocols that clients speak. Each turns a call into a `Request` for the one `Pipeline`."""
