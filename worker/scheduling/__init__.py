"""The worker's requests, and which of their tokens go into each step."""
