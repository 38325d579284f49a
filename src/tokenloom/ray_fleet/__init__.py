"""A cluster file's fleet on a Ray cluster."""
