"""What users of a release depend on: its wire, its stored files and its public surface.

Each release has a folder here, which `python -m tests.released.record COMMIT` writes by running
that commit's own code.
"""

from pathlib import Path

RELEASES = ("2e7090d",)
FOLDER = Path(__file__).parent
