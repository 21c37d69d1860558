"""The code of today's manual and of the released ones."""

import ast
import pathlib
import re

from tests.optional import has_nnx

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = sorted((ROOT / "tests" / "data").glob("manual_*/*.txt"))


def blocks(page):
    """Each block of code, after as many empty lines as make its line numbers the page's."""
    text = page.read_text("utf-8")
    pattern = r"^```python\n(.*?)^```" if page.suffix == ".md" else r"(.+?)(?:# %%|\Z)"
    found = re.finditer(pattern, text, re.M | re.S)
    return ["\n" * text.count("\n", 0, x.start(1)) + x[1] for x in found]


def statements(page):
    return [ast.dump(x) for block in blocks(page) for x in ast.parse(block).body]


def released_and_changed():
    """The released pages but those that only repeat another page's code, or the start of it.

    A block that stands on two pages still runs on both if what comes before it differs.
    """
    seen = [statements(page) for page in PAGES]
    for page in reversed(RELEASED):
        own = statements(page)
        if not any(other[: len(own)] == own for other in seen):
            seen.append(own)
            yield page


def run(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if "nnx" not in block or has_nnx():
            exec(compile(block, page, "exec"), namespace)
