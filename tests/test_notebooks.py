import pathlib
import re

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.slow


NOTEBOOKS = sorted((pathlib.Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# A few small random images, so that the tests are quick and need no data set.
STAND_IN = """
def load(split):
    rng = np.random.default_rng(len(split))
    return rng.random((200, 4, 4), "float32"), rng.integers(10, size=200, dtype="int32")

fashion_mnist.load = load
"""


def count_figures(notebook):
    """Counts the figures, and checks that no output is a warning, an error or a machine's path."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert not re.search(r"site-packages|(^|\s)/\w+/|\bnan\b", text), text
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_the_notebooks_are_found():
    assert len(NOTEBOOKS) == 9


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_cleanly_and_is_stored_with_its_figures(path):
    notebook = nbformat.read(path, as_version=4)
    stored = count_figures(notebook)
    for cell in notebook.cells:
        if "import fashion_mnist" in cell.source:
            cell.source += STAND_IN
    nbclient.execute(notebook, cwd=path.parent, timeout=600)
    assert count_figures(notebook) == stored > 0
