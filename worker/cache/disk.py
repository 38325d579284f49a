"""Saved KV state as files. Whatever is wrong with one, it is a miss."""

import itertools
import logging
import os
import struct
import zlib
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filelock

from tokenloom.protocol.errors import StartupError
from tokenloom.runtime.prefix_tree import TOKEN_BYTES
from tokenloom.worker.backend import State

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MAGIC = b"TLKV"
# Magic, version, model fingerprint, namespace, start, tokens, state's length, state's CRC-32.
# Then come the tokens, a CRC-32 of all so far, and the state.
_HEAD = struct.Struct("<4sI16s16sIIQI")
_CRC = struct.Struct("<I")
_MAX_UNWRITTEN_BYTES = 256 << 20


class Label(NamedTuple):
    """What a piece of saved state covers: the tokens of `key` from `start` on, in a namespace."""

    namespace: bytes
    key: bytes
    start: int


class Disk:
    """The disk tier: a locked folder of checksummed state files, written on a background thread."""

    def __init__(self, root: Path, fingerprint: bytes, capacity: int) -> None:
        """Locks the first folder under `root` that is free, so that workers may share `root`."""
        self.capacity = capacity
        self._fingerprint = fingerprint
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="kv-disk")
        self._unwritten = OrderedDict[Path, tuple[State, Future[None]]]()
        self._unwritten_bytes = 0
        self._has_complained = False
        try:
            self._folder, self._lock = _claim_folder(root / fingerprint.hex())
        except OSError as error:
            raise StartupError(
                f"cannot use {root} for --kv-disk: {error.strerror}; choose a writable folder"
            ) from None

    def scan(self) -> list[tuple[Path, Label, int]]:
        """Returns earlier runs' files with their labels and sizes, least recently used first.

        Files that are incomplete or have a bad header are deleted.
        """
        for partial in self._folder.glob("*.partial"):
            _delete(partial)
        found = []
        for path in self._folder.glob("*.kv"):
            try:
                with path.open("rb") as file:
                    label, size, _ = self._read_head(file)
                found.append((path.stat().st_mtime_ns, path, label, size))
            except (OSError, ValueError, struct.error):
                _delete(path)
        return [(path, label, size) for _, path, label, size in sorted(found)]

    def write(self, label: Label, state: State, wait: bool = False) -> Path | None:
        """Starts writing `state` to a new file, and returns its path.

        Returns None if the disk is too far behind, unless it may `wait` until the write ends.
        """
        self._forget_written()
        if self._unwritten_bytes > _MAX_UNWRITTEN_BYTES and not wait:
            return None
        path = self._folder / f"{os.urandom(12).hex()}.kv"
        job = self._writer.submit(self._write, path, label, state)
        self._unwritten[path] = state, job
        self._unwritten_bytes += len(state)
        if wait:
            job.result()
        return path

    def read(self, path: Path, expected: Label) -> State | None:
        """Returns the state saved at `path`, or None if it is missing, damaged or mislabelled."""
        if path in self._unwritten and not self._unwritten[path][1].done():
            return self._unwritten[path][0]
        with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            label, size, checksum = self._read_head(file)
            state = file.read(size)
            if label == expected and zlib.crc32(state) == checksum:
                os.utime(path)
                return state
        log.warning("ignoring the damaged or missing cache file %s", path)
        return None

    def delete(self, path: Path) -> None:
        """Deletes the file in the background."""
        self._writer.submit(_delete, path)  # after its write

    def close(self) -> None:
        """Finishes the pending writes and deletions, and unlocks the folder."""
        self._writer.shutdown()
        self._lock.release()

    def _forget_written(self) -> None:
        while self._unwritten:
            path, (state, job) = next(iter(self._unwritten.items()))
            if not job.done():  # and nor are the later ones
                return
            del self._unwritten[path]
            self._unwritten_bytes -= len(state)

    def _write(self, path: Path, label: Label, state: State) -> None:
        sizes = (label.start, len(label.key) // TOKEN_BYTES, len(state), zlib.crc32(state))
        head = (
            _HEAD.pack(_MAGIC, FORMAT_VERSION, self._fingerprint, label.namespace, *sizes)
            + label.key
        )
        partial = path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                file.writelines([head, _CRC.pack(zlib.crc32(head)), state])
            partial.replace(path)
        except OSError as error:
            _delete(partial)
            if not self._has_complained:
                self._has_complained = True
                log.warning("cannot write to --kv-disk: %s", error)

    def _read_head(self, file: BinaryIO) -> tuple[Label, int, int]:
        head = file.read(_HEAD.size)
        *identity, namespace, start, tokens, size, checksum = _HEAD.unpack(head)
        length = _HEAD.size + tokens * TOKEN_BYTES + _CRC.size + size
        ours = [_MAGIC, FORMAT_VERSION, self._fingerprint]
        if identity != ours or length != os.fstat(file.fileno()).st_size or start >= tokens:
            raise ValueError("not a whole file of this model's")
        key = file.read(tokens * TOKEN_BYTES)
        if file.read(_CRC.size) != _CRC.pack(zlib.crc32(head + key)):
            raise ValueError("damaged")
        return Label(namespace, key, start), size, checksum


def _claim_folder(parent: Path) -> tuple[Path, filelock.BaseFileLock]:
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # the files hold users' prompts
    for number in itertools.count():
        folder = parent / f"v{FORMAT_VERSION}-{number}"
        folder.mkdir(exist_ok=True)
        lock = filelock.FileLock(folder / "lock")
        with suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            break
    return folder, lock


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
