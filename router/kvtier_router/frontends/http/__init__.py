"""The HTTP server: routes, bodies, streams and errors."""
