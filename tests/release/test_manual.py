"""The code of release 0.1's README and manual (5da47bb) must go on running. Never edit it."""

import pathlib

import pytest

from tests.optional import has_nnx

FOLDER = pathlib.Path(__file__).parents[1] / "data" / "manual_0_1"
PAGES = "README batch_norm devices estimator extending frameworks gru layers operators optimizer"


@pytest.mark.parametrize("name", PAGES.split())
def test_released_page_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    page = FOLDER / f"{name}.txt"
    namespace, lines_before = {"__name__": "__main__"}, 0
    for block in page.read_text("utf-8").split("# %%"):
        if "nnx" not in block or has_nnx():
            exec(compile("\n" * lines_before + block, page, "exec"), namespace)
        lines_before += block.count("\n")
