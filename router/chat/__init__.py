"""Chats in no API's terms: tools, reasoning and the grammars for them, and the answer as events.

The router uses it to choose a chat's grammar, and the client to read the answer.
"""
