import ast
import re

import pytest

import jaxcurv
from tests import manuals
from tests.manuals import PAGES, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", [*filter(manuals.blocks, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    manuals.run(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_first_page_leads_to_every_page_and_notebook():
    first = (ROOT / "docs" / "index.md").read_text("utf-8")
    others = [*PAGES[1:], *(ROOT / "notebooks").glob("*.ipynb")]
    assert [page.name for page in others if f"{page.name})" not in first] == ["index.md"]


def test_reference_has_every_public_name():
    listed = re.findall(r"^::: jaxcurv\.(.*)", (ROOT / "docs" / "reference.md").read_text(), re.M)
    assert sorted(listed) == sorted(jaxcurv.__all__)


def test_quoted_messages_are_those_of_the_package():
    strings = [
        node.value
        for path in (ROOT / "jaxcurv").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    cells = re.findall(r"^\| (`[^|]*`) \|", (ROOT / "docs" / "errors.md").read_text("utf-8"), re.M)
    quotes = [quote for cell in cells for quote in cell.strip("`").split("`, `")]
    assert quotes
    assert [quote for quote in quotes if not any(quote in text for text in strings)] == []
