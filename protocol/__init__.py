"""Messages, their codec, socket set-up and limits. Needs only pyzmq and msgspec."""
