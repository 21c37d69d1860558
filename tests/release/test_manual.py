"""The code of the manuals of 0.1 (5da47bb) and 0.2 (59855a0) must go on running. Never edit it."""

import pathlib

import pytest

from tests.optional import has_nnx

pytestmark = pytest.mark.slow


PAGES = sorted((pathlib.Path(__file__).parents[1] / "data").glob("manual_*/*.txt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.stem}")
def test_released_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace, lines_before = {"__name__": "__main__"}, 0
    for block in page.read_text("utf-8").split("# %%"):
        if "nnx" not in block or has_nnx():
            exec(compile("\n" * lines_before + block, page, "exec"), namespace)
        lines_before += block.count("\n")
