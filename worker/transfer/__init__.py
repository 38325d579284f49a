"""Moving KV state between workers. Only `sockets.py` does I/O."""
