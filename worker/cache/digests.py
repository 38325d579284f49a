"""The hashes of models' files, which the disk tier remembers so that a restart reads none twice."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

_FOLDER = "digests-v1"
_MOST_KEPT = 1024


def file_digest(path: Path, root: Path) -> bytes:
    """Returns a file's SHA-256, from the folder `root` unless the file has been touched since."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        facts = (str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        note = root / _FOLDER / hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]
        with suppress(OSError):
            digest, check = (saved := note.read_bytes())[:32], saved[32:]
            if check == hashlib.sha256(digest).digest():
                return digest
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError):  # the disk tier will say what is wrong with its folder
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.parent.mkdir(exist_ok=True)
        for old in sorted(note.parent.iterdir(), key=os.path.getmtime)[: 1 - _MOST_KEPT]:
            old.unlink()
        note.write_bytes(digest + hashlib.sha256(digest).digest())
    return digest
