"""Shows the doctests in docstrings as code, where Markdown would take `>>>` for a quotation."""

import re

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            session = re.compile(r"^>>> .*(\n.+)*", re.M)
            obj.docstring.value = session.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
