"""Speed against llama-server and against a bare decode loop. Run `make bench`."""
