"""The HTTP frontend. It reaches the cluster only through `RouterClient`."""
