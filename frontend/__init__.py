"""The HTTP process. It reaches the cluster only through `RouterClient`."""
