"""Frames from other implementations of the wire, kept outside the repo."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "wire" / "fixtures"


def golden(name):
    if not FOLDER.is_dir():
        pytest.skip("the golden frames in ../shared/wire/fixtures are absent")
    return [bytes.fromhex(line) for line in (FOLDER / f"{name}.hex").read_text().split()]
