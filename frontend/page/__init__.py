"""The web page: a chat, and an operator's view of the cluster."""
