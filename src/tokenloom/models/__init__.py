"""Model files and vocabularies, which both the router and the worker need."""
