"""Reports that read well in a terminal and in a notebook."""

import dataclasses
import html
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax

from jaxcurv._core.brief import brief
from jaxcurv._matrices import blocks
from jaxcurv._matrices.layout import Layout
from jaxcurv._matrices.sums import Statistics

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """A caption and rows, each a dictionary from a column's name to its text; then a note, and
    the rows of a loss's `terms`."""

    caption: str
    rows: list[dict[str, str]]
    note: str = ""
    terms: Sequence[dict[str, str]] = ()

    def __repr__(self) -> str:
        terms = ["", *_lines(self.terms)] if self.terms else []
        return "\n".join([*_lines(self.rows), self.caption, *filter(None, [self.note]), *terms])

    def _repr_html_(self) -> str:
        note = "".join(f"<p>{html.escape(line)}</p>" for line in self.note.splitlines())
        terms = _html("The loss's terms", self.terms) if self.terms else ""
        return _html(self.caption, self.rows) + note + terms


def shown(cls: type[_T]) -> type[_T]:
    """Has a named tuple print its fields briefly, and display them as a table."""

    def fields(self: Any) -> dict[str, str]:
        more = {name: str(x) for name, x in getattr(self, "__dict__", {}).items()}
        return {name: brief(x) for name, x in zip(self._fields, self, strict=True)} | more

    def text(self: Any) -> str:
        return f"{cls.__name__}({', '.join(f'{k}={x}' for k, x in fields(self).items())})"

    def table(self: Any) -> str:
        return _html(cls.__name__, [{"field": k, "value": x} for k, x in fields(self).items()])

    cls.__repr__, cls._repr_html_ = text, table  # type: ignore[method-assign, assignment, attr-defined]
    return cls


def _lines(rows: Sequence[dict[str, str]]) -> list[str]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _html(caption: str, rows: Sequence[dict[str, str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        start = f'<{tag} style="text-align: left">'
        return "<tr>" + "".join(f"{start}{html.escape(x)}</{tag}>" for x in cells) + "</tr>"

    head = line("th", rows[0]) if rows else ""
    body = "".join(line("td", row.values()) for row in rows)
    return (
        f"<table><caption>{html.escape(caption)}</caption>"
        f"<thead>{head}</thead><tbody>{body}</tbody></table>"
    )


def nbytes(arrays: Iterable[Any]) -> int:
    """The size of these arrays or outlines."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def memory(arrays: Iterable[Any]) -> str:
    """The size of these arrays, in a unit that suits it."""
    size = float(nbytes(arrays))
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def factor_shapes(stored: blocks.Stored) -> str:
    """The shapes of a block's factors. `stored` may hold outlines in place of arrays."""
    return jax.eval_shape(blocks.load, stored).summary()


def block_table(title: str, layout: Layout, stored: Statistics) -> Table:
    """One row for each block."""
    if not all(hasattr(x, "shape") for block in stored.values() for x in block.values()):
        return Table(f"{title}({stored})", [])
    biases = {place.name: place.bias.name for place in layout.blocks if place.bias}
    rows = [
        {
            "block": name,
            "bias": biases.get(name, ""),
            "factors": factor_shapes(block),
            "memory": memory(block.values()),
        }
        for name, block in stored.items()
    ]
    return Table(f"{title}: {memory(x for block in stored.values() for x in block.values())}", rows)
