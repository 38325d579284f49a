"""What each bound of docs/limits.md costs at a tenth of it and at it, and what lies past it."""
