"""The HTTP server: routes, access checks, event streams and the web page."""
