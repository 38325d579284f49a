"""What the router remembers of calls, requests and workers. One module writes each field."""
