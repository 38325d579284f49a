"""Keeping computed tokens, on the device, in host memory and on disk."""
