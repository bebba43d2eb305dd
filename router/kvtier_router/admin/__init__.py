"""The `Admin` gRPC service. docs/operating/admin.md describes its verbs."""
