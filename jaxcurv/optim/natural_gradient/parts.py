"""The rows `R` of one batch's Gauss-Newton matrix `RᵀR`, loss by loss."""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.pieces import PIECE, total
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation import modes
from jaxcurv._estimation.row_pieces import sum_over_rows
from jaxcurv._estimation.rows import RowSource
from jaxcurv._matrices import outer
from jaxcurv._matrices.gradients import Gradients

# A kernel of this many multiplications takes about a millisecond, however it is computed.
_QUICK = 2**26


class Part(NamedTuple):
    """This replica's rows of one marked loss.

    Attributes:
        rows: Of size `(n, k)`.
        means: `(c, n, k)`: unit vectors, over all replicas, along which centring removes the rows.
        residuals: `ρ`, of shape `(n, k)`; zeros for a loss that has none.
    """

    rows: Gradients
    means: Array
    residuals: Array

    @classmethod
    def of(cls, source: RowSource, axis_name: AxisName) -> "Part":
        # XLA would compute the residuals again for each entry of the rows that they multiply.
        rows, residuals = source.rows(), source.residuals()
        means = [source.by_example(x) for x in _means(source, axis_name)]
        return cls(
            rows, jnp.array(means, rows.dtype).reshape(-1, *rows.size), residuals.astype(rows.dtype)
        )

    def block(self, index: Array, count: int) -> "Part":
        """Every `count`-th example from `index` on, with zeros past the last."""
        which = index + count * jnp.arange(math.ceil(self.rows.size[0] / count))
        rows, residuals = jax.tree.map(
            lambda x: x.at[which].get(mode="fill", fill_value=0), (self.rows, self.residuals)
        )
        return Part(rows, jnp.zeros((0, *rows.size), rows.dtype), residuals)

    def packed(self) -> "Part":
        """The same, with the rows as one matrix."""
        rows = self.rows.flat().reshape(*self.rows.size, -1)
        return self._replace(rows=Gradients((), {"": rows}, (), (("", rows.shape[2:]),)))

    def centred(self, axis_name: AxisName) -> Gradients:
        """The rows less their mean, if they can be held. Their kernel then cancels less."""
        if not len(self.means) or math.prod(self.rows.size) * self.rows.width > 4 * PIECE:
            return self.rows
        leaves = self.rows.leaves()
        for mean in self.means:
            centre = replicas.psum(self.rows.combine(mean), axis_name)
            leaves = {k: x - jnp.tensordot(mean, centre[k], 0) for k, x in leaves.items()}
        return Gradients((), leaves, (), self.rows.shapes)


def _means(source: RowSource, axis_name: AxisName) -> list[Array]:
    """For a centred loss, `1/√Σw` at the real parts of its outputs, and at the imaginary ones."""
    if not source.mark.loss.centered:
        return []
    (outputs,), root = source.passes.outputs, source.root_weight
    unit = linalg.ratio(1, jnp.sqrt(replicas.psum(jnp.sum(root**2), axis_name)))
    return [
        jnp.zeros_like(outputs, root.dtype).at[..., i].set(unit) for i in range(outputs.shape[-1])
    ]


def are_best_packed(parts: list[Part]) -> bool:
    """Whether the rows fit in one matrix, whose kernel costs little more than that of the layers.

    A product with `R` is then one operation, and not several for each layer.
    """
    height, width = sum(math.prod(x.rows.size) for x in parts), parts[0].rows.width
    by_layers = sum(x.rows.kernel_cost() ** 0.5 for x in parts) ** 2
    return height * width <= 4 * PIECE and height**2 * width / 2 <= 2 * by_layers + _QUICK


def gauss_newton(sources: list[RowSource], rows: list[Gradients], axis_name: AxisName) -> Array:
    """`RᵀR`, from a piece of the rows at a time. `rows`, if any, stand for those of the sources."""
    pairs = itertools.zip_longest(sources, rows)
    return replicas.pmean(total(_gram(x, y, axis_name) for x, y in pairs), axis_name)


def _gram(source: RowSource, given: Gradients | None, axis_name: AxisName) -> Array:
    means = _means(source, axis_name)
    seeds = [modes.weigh(source.root_weight**2, x) for x in means]
    sums = [replicas.psum(source.passes.pull_back([x])[0], axis_name) for x in seeds]
    centres = [replicated(lambda x: trees.ravel(x, source.shapes))(x) for x in sums]

    def piece(rows: Array, entries: list[Array]) -> Array:
        for mean, centre in zip(entries, centres, strict=True):
            rows -= mean[:, None] * centre[None]
        return outer.products(columns := rows.T, columns)

    return sum_over_rows(piece, source, list(map(source.by_example, means)), given)
