"""What a worker does once: fit the model into memory, time it, and build its parts."""
