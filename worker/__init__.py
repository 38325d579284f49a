"""The worker: it takes token ids, decodes continuous batches and returns token ids."""
