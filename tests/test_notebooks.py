import pathlib
import re

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def count_figures(notebook):
    """Counts the figures, and checks that no output is a warning, an error or a machine's path."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert not re.search(r"site-packages|(^|\s)/\w+/|\bnan\b", text), text
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_there_are_five_notebooks():
    assert len(NOTEBOOKS) == 5


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_cleanly_and_is_stored_with_its_figures(path):
    notebook = nbformat.read(path, as_version=4)
    stored = count_figures(notebook)
    nbclient.execute(notebook, cwd=path.parent, timeout=600)
    assert count_figures(notebook) == stored > 0
