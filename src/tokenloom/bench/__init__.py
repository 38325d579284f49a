"""`tokenloom bench`: seeded workloads, run in turn on us and on llama-server."""
