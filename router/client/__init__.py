"""The client that frontends embed. It imports only pyzmq and msgspec."""
