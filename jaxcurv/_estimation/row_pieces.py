"""A loss's rows as matrices, in pieces of bounded memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core.pieces import sum_in_pieces
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation.rows import RowSource
from jaxcurv._matrices.gradients import Gradients


def sum_over_rows(
    f: Callable[[Array, list[Array]], Array],
    source: RowSource,
    columns: list[Array],
    given: Gradients | None = None,
    add: Callable[[Array, Array], Array] = jnp.add,
) -> Array:
    """The sum of `f(rows, entries)` over pieces of the rows, which may be `given`.

    `columns` have a number for each row, in the shape `(n, k)`, and `entries` those of the piece.
    """
    width = sum(map(math.prod, source.shapes.values()))

    @replicated
    def of_rows(rows: Gradients, columns: list[Array]) -> Array:
        def piece(start: Any, size: int) -> Array:
            part, own = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size), (rows, columns)
            )
            return f(part.flat(), [x.ravel() for x in own])

        return sum_in_pieces(piece, rows.size[0], rows.size[1] * width, add)

    def of_passes(start: Any, size: int) -> Array:
        own = [lax.dynamic_slice_in_dim(x, start, size, 1) for x in columns]
        return of_rows(source.rows(start + jnp.arange(size, dtype=jnp.int32)), own)

    if given is not None:
        return of_rows(given, columns)
    numbers = 1 if source.by_columns else source.held // source.count + 1
    return sum_in_pieces(of_passes, source.count, numbers, add)
