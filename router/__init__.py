"""The router, its client and the detokenizer."""
