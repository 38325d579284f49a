"""The public surface: a change to it is seen, and nothing that was released is gone."""

import pytest

from tests.released import FOLDER, RELEASES
from tests.released.surface import list_surface


@pytest.fixture(scope="module")
def surface():
    return list_surface().splitlines()


def test_it_is_as_listed(surface):
    assert surface == (FOLDER / "surface.txt").read_text().splitlines(), "see surface.py"


@pytest.mark.parametrize("release", RELEASES)
def test_all_of_a_release_is_still_there(surface, release):
    released = (FOLDER / release / "surface.txt").read_text().splitlines()
    assert [line for line in released if line not in surface] == []
