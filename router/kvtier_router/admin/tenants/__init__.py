"""The admin verbs that change the tenants file."""
