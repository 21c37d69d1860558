"""The code of the manuals of 0.1 (5da47bb) and 0.2 (59855a0) must go on running. Never edit it."""

import pytest

from tests import manuals

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "page", [*manuals.released_and_changed()], ids=lambda page: f"{page.parent.name}/{page.stem}"
)
def test_released_page_runs(page, tmp_path, monkeypatch):
    manuals.run(page, tmp_path, monkeypatch)
