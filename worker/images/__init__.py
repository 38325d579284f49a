"""Images on the worker: encoding them between steps, and the positions of their cells."""
