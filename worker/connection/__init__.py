"""Joining routers and other gateways, and the messages to and from them."""
