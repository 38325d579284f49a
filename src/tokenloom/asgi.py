"""The HTTP frontend as an ASGI app, to run under any server or mount in another app."""

from tokenloom.frontend.http.app import create_app

__all__ = ["create_app"]
