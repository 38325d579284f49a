"""Starting a cluster's processes on a machine, and keeping them running."""
