"""The engine of a model that embeds or reranks, with no I/O."""
