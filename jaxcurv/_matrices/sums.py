"""The sums over rows that Kronecker factors are made of, and the form in which they are stored."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas

# The stored form of each block, by its name.
Statistics = dict[str, dict[str, Array]]

_TRANSPOSED = "_transposed"


class Sums(NamedTuple):
    """`Σaaᵀ`, the count of rows, and `Σggᵀ`, each with a leading axis over a stack of matrices."""

    a: Array
    rows: Array
    g: Array

    @property
    def mean_inputs(self) -> Array:
        """The factor `A`."""
        return linalg.scale(self.a, linalg.ratio(1, self.rows))


def total(parts: list[Sums]) -> Sums:
    """The sums over the rows of all the parts."""
    return Sums(*(functools.reduce(linalg.add, x) for x in zip(*parts, strict=True)))


def weighted(parts: list[Sums], axis_name: replicas.AxisName) -> Sums:
    """The total over a weight's uses, in which each use counts as it does in the curvature.

    Uses add up to `Σ A⊗G`. A plain total pairs the large inputs of one use with the large
    cotangents of another, as with a value and its derivatives in a differential equation. These
    factors have the same two partial traces as that sum.
    """
    own = [jnp.stack([linalg.trace(x.a), x.rows, linalg.trace(x.g)]) for x in parts]
    a, rows, g = replicas.pmean(jnp.stack(own, 1), axis_name)
    share, size = linalg.ratio(g, g.sum(0)), linalg.ratio(a, rows)
    on_a = linalg.ratio(share * rows.sum(0), rows * share.sum(0), 1.0)
    on_g = linalg.ratio(size, jnp.sum(share * size, 0, keepdims=True), 1.0)
    scaled = zip(parts, on_a, on_g, strict=True)
    return total([Sums(linalg.scale(x.a, p), x.rows, linalg.scale(x.g, q)) for x, p, q in scaled])


def store(direct: Sums, transposed: Sums | None = None) -> dict[str, Array]:
    """The stored form of the sums over a weight's uses as it stands, and transposed."""
    others = transposed._asdict() if transposed else {}
    return direct._asdict() | {field + _TRANSPOSED: x for field, x in others.items()}


def terms(stored: dict[str, Array]) -> tuple[Sums, Sums | None]:
    """The inverse of `store`."""
    direct, *transposed = (
        Sums(*(stored[field + suffix] for field in Sums._fields))
        for suffix in ("", _TRANSPOSED)
        if "rows" + suffix in stored
    )
    return direct, transposed[0] if transposed else None


def _is_input(field: str) -> bool:
    return field.removesuffix(_TRANSPOSED) in ("a", "rows")


def of_inputs(statistics: Statistics) -> Statistics:
    """The sums that count rows, and so do not change with the loss's scale."""
    return {k: {f: x for f, x in block.items() if _is_input(f)} for k, block in statistics.items()}


def of_cotangents(statistics: Statistics) -> Statistics:
    """The other sums, which are proportional to the loss."""
    return {
        k: {f: x for f, x in block.items() if not _is_input(f)} for k, block in statistics.items()
    }


def replace(statistics: Statistics, part: Statistics) -> Statistics:
    """`statistics`, with the sums of `part` added or put in place of its own."""
    return {name: block | part.get(name, {}) for name, block in statistics.items()}


def map_part(f: Callable[[Array], Any], part: Callable, statistics: Statistics) -> Statistics:
    """`statistics`, with `f` applied to the sums that `part` picks."""
    changed = {k: {field: f(x) for field, x in own.items()} for k, own in part(statistics).items()}
    return replace(statistics, changed)
