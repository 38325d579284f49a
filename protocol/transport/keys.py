"""CurveZMQ keys. The cluster's own processes share one, and each client has another."""

import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import zmq

from tokenloom.protocol.errors import StartupError

KEY_VARIABLE = "TOKENLOOM_KEY"
CLUSTER_FILE = "cluster.key"
_MAX_FILE_BYTES = 1 << 20

PUBLIC_KEY_PATTERN = r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}\Z"
_Z85 = Annotated[str, msgspec.Meta(pattern=PUBLIC_KEY_PATTERN)]


class Key(msgspec.Struct, frozen=True):
    """The contents of a key file: a CurveZMQ key pair, and the router's public key."""

    version: Literal[1]  # of the file's format
    public: _Z85
    secret: _Z85
    router: _Z85  # the router's public key
    clients: tuple[_Z85, ...] = ()  # in the cluster's key: who else may connect

    @property
    def is_clusters(self) -> bool:
        """Whether this is the key that the cluster's own processes share, and not a client's."""
        return self.public == self.router

    def __repr__(self) -> str:
        return f"Key(public={self.public!r})"


def load_key(path: str | os.PathLike[str]) -> Key:
    """Reads a key file, and raises `StartupError` unless it holds a matching key pair."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES)
        # It may have been through an editor or a shell on Windows.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        key = msgspec.json.decode(text, type=Key)
        if zmq.curve_public(key.secret.encode()) != key.public.encode():
            raise ValueError("its two halves do not match")
    except OSError as error:
        raise StartupError(f"cannot read the key {path}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError, zmq.ZMQError) as error:
        raise StartupError(
            f"{path} is not a key ({error}); make one with `tokenloom keygen`"
        ) from None
    return key


def load_cluster_key(path: Path | None) -> Key | None:
    """Reads the cluster's key if a path is given, and refuses a client's key."""
    key = load_key(path) if path else None
    if key and not key.is_clusters:
        raise StartupError(f"{path} is a client's key; this process needs {CLUSTER_FILE}")
    return key


def generate_keys(folder: Path, clients: int) -> list[Path]:
    """Makes the cluster's key unless it is there, and adds keys for `clients` more clients.

    Returns the files that it wrote, the cluster's first.
    """
    cluster_path = folder / CLUSTER_FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        cluster = (load_cluster_key(cluster_path) if cluster_path.exists() else None) or _new_key()
        written, allowed, number = [cluster_path], list(cluster.clients), 0
        while len(written) <= clients:
            number += 1
            if not (path := folder / f"client-{len(cluster.clients) + number}.key").exists():
                key = _new_key(cluster.public)
                _write(path, key)
                written.append(path)
                allowed.append(key.public)
        _write(cluster_path, msgspec.structs.replace(cluster, clients=tuple(allowed)))
    except OSError as error:
        raise StartupError(f"cannot write keys to {folder}: {error.strerror}") from None
    return written


def _new_key(router: str | None = None) -> Key:
    public, secret = (half.decode() for half in zmq.curve_keypair())
    return Key(1, public, secret, router or public)


def _write(path: Path, key: Key) -> None:
    partial = path.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(key)) + b"\n")
    partial.replace(path)
