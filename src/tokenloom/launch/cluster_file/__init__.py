"""The cluster file: its keys, how it is read, and what it says."""
