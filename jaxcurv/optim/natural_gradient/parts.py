"""The rows `R` of one batch's Gauss-Newton matrix `RᵀR`, loss by loss."""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import kernels, linalg, replicas, trees
from jaxcurv._core.pieces import PIECE, sum_in_pieces, total
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation import modes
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
        rows, (outputs,), (targets,) = source.rows(), source.passes.outputs, source.passes.targets
        residual = source.mark.loss.residual or (lambda x, *_: jnp.zeros_like(x))
        residuals = source.by_example(residual(outputs, *targets).astype(rows.dtype))
        # XLA would compute them again for each entry of the rows that they multiply.
        residuals = kernels.once(residuals)
        means = [source.by_example(x) for x in _means(source, axis_name)]
        return cls(rows, jnp.array(means, rows.dtype).reshape(-1, *rows.size), residuals)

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


def gauss_newton(
    sources: list[RowSource],
    axis_name: AxisName,
    units: Array | None = None,
    rows: list[Gradients] | None = None,
) -> Array:
    """`RᵀR`, with the columns of `R` multiplied by `units`, from a piece of the rows at a time.

    `rows` stand for those of the sources.
    """
    pairs = itertools.zip_longest(sources, rows or [])
    return replicas.pmean(total(_gram(x, axis_name, units, y) for x, y in pairs), axis_name)


def _gram(
    source: RowSource, axis_name: AxisName, units: Array | None, given: Gradients | None
) -> Array:
    names, means = tuple(source.shapes), _means(source, axis_name)
    seeds = [modes.weigh(source.root_weight**2, x) for x in means]
    centres = [
        trees.ravel(replicas.psum(source.passes.pull_back([x])[0], axis_name), names) for x in seeds
    ]
    means, width = list(map(source.by_example, means)), sum(map(math.prod, source.shapes.values()))

    def of_rows(found: Gradients, means: list[Array], centres: list[Array]) -> Array:
        def piece(start: Any, size: int) -> Array:
            part, own = jax.tree.map(
                lambda x: lax.dynamic_slice_in_dim(x, start, size), (found, means)
            )
            rows = part.flat()
            for mean, centre in zip(own, centres, strict=True):
                rows -= mean.reshape(-1, 1) * centre[None]
            columns = rows.T if units is None else rows.T * units[:, None]
            return outer.products(columns, columns)

        return sum_in_pieces(piece, found.size[0], found.size[1] * width)

    if given is not None:
        return replicated(of_rows)(given, means, centres)

    def of_passes(start: Any, size: int) -> Array:
        which = start + jnp.arange(size, dtype=jnp.int32)
        return replicated(of_rows)(source.rows(which), [x[:, which] for x in means], centres)

    return sum_in_pieces(
        of_passes, source.count, 1 if source.by_columns else source.held // source.count + 1
    )
