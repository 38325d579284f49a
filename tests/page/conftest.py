from contextlib import closing

import pytest

from tests.page.stage import Stage


@pytest.fixture
def stage(page, tiny_cluster):
    with closing(Stage(page, tiny_cluster.url)) as staged:
        yield staged


@pytest.fixture
def clipboard(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    return lambda: page.evaluate("navigator.clipboard.readText()")
