"""A release's source, from the git history."""

import io
import subprocess
import tarfile

from tests.released import FOLDER


def export(commit, folder):
    """Unpacks `commit`, and gives the variables with which Python imports it instead of ours."""
    command = ["git", "archive", commit]
    archive = subprocess.run(command, cwd=FOLDER.parents[1], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}
