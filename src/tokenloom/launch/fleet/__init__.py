"""The workers of a cluster file: which are to run, in how much memory, and keeping it so."""
