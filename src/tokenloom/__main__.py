"""Runs the command line as `python -m tokenloom`."""

from tokenloom.cli import main

main()
