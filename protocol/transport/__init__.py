"""ZeroMQ sockets, their addresses and their keys."""
