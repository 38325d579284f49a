"""The router's state and decisions, with no I/O."""
