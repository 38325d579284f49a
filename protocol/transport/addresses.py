"""Checking `tcp://` and `ipc://` addresses, and the files behind the latter."""

import errno
import ipaddress
import itertools
import secrets
import socket
from pathlib import Path

import zmq

from tokenloom.protocol.errors import StartupError

DNS_SCHEME = "dns://"  # for each address that a name has, now and later
_MAX_PORT = 65_535
# Below the ports that the system hands out by itself, one of which could be taken at any moment.
_FIRST_PORT, _PORTS = 10_000, 10_000
_port_numbers = itertools.count(secrets.randbelow(_PORTS))


def ipc_path(address: str) -> Path | None:
    """Returns the file behind an `ipc://` address, or None for any other address."""
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def tcp_host(address: str) -> str:
    """Returns the host of a `tcp://` address. An IPv6 host keeps its brackets."""
    return address.removeprefix("tcp://").rpartition(":")[0]


def is_wildcard(address: str) -> bool:
    """Returns whether binding the address listens on every network interface."""
    return address.startswith("tcp://") and tcp_host(address) in ("*", "0.0.0.0", "[::]")


def is_local(address: str) -> bool:
    """Returns whether only this machine can reach the address: it is loopback, or not TCP."""
    if not address.startswith("tcp://"):
        return True
    host = tcp_host(address)
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo", "lo0")


def dialable(address: str) -> str:
    """Returns the address at which this machine reaches a socket bound to `address`."""
    return f"tcp://127.0.0.1:{address.rpartition(':')[2]}" if is_wildcard(address) else address


def host_facing(address: str) -> str:
    """Returns the host of this machine from which a `tcp://` address is reached."""
    found = socket.getaddrinfo(tcp_host(address).strip("[]"), 1, type=socket.SOCK_DGRAM)
    family, kind, *_, destination = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # which only picks the route, and sends nothing
        host: str = probe.getsockname()[0]
    return f"[{host}]" if ":" in host else host


def is_host_and_port(text: str) -> bool:
    """Returns whether the text is HOST:PORT, with a port from 1 to 65535."""
    host, _, port = text.rpartition(":")
    return bool(host) and port.isascii() and port.isdigit() and 0 < int(port) <= _MAX_PORT


def check_address(address: str) -> None:
    """Raises `StartupError` unless the address is a usable `tcp://HOST:PORT` or `ipc://PATH`."""
    if address.startswith("ipc://") and address != "ipc://":
        if len(address.removeprefix("ipc://").encode()) > zmq.IPC_PATH_MAX_LEN:
            raise StartupError(
                f"the path in {address!r} is over {zmq.IPC_PATH_MAX_LEN} bytes; use a shorter one"
            )
        return
    if not (address.startswith("tcp://") and is_host_and_port(address.removeprefix("tcp://"))):
        raise StartupError(f"{address!r} is not an address; write tcp://HOST:PORT or ipc://PATH")


def is_listening(path: Path) -> bool:
    """Returns whether a process accepts connections on the Unix socket at `path`."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def remove_stale_socket(address: str) -> None:
    """Deletes the file behind an ipc address, unless a process is listening on it."""
    path = ipc_path(address)
    if path and path.is_socket() and not is_listening(path):
        path.unlink(missing_ok=True)


def free_port() -> int:
    """Returns a loopback TCP port that is free now, without reserving it."""
    while True:
        port = _FIRST_PORT + next(_port_numbers) % _PORTS
        try:
            socket.create_server(("127.0.0.1", port)).close()
            return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def free_address() -> str:
    """Returns a loopback `tcp://` address whose port is free now."""
    return f"tcp://127.0.0.1:{free_port()}"


def listen_on(host: str, port: int, flag: str) -> socket.socket:
    """Opens a plain listening TCP socket, or raises a `StartupError` that points to `flag`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        reason = "already in use" if is_taken else "not an address that this process can have"
        raise StartupError(
            f"cannot listen on {host}:{port}: {reason}; choose another with {flag}"
        ) from None
