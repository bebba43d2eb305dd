"""Threads and caches that tenants share, in routers and in workers."""
