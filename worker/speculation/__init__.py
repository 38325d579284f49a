"""Guessing the next tokens, so that one decode can confirm several."""
