"""The decode loop, from a request's arrival to its last frame, with no I/O."""
