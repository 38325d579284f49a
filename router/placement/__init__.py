"""Which waiting request goes to which worker, with no I/O."""
