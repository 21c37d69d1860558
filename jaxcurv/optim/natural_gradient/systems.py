"""One batch's Gauss-Newton matrix `G = RᵀR`, in the three forms in which `G + λI` is solved.

`R` has a row for each output of each example, and a column for each parameter. The smaller of `RRᵀ`
and `RᵀR` is factorised. If both are too large, conjugate gradients need only products with `G`, and
start from a sweep over blocks of rows.

Squared errors and scores have the gradient `Rᵀρ`, for their weighted residuals `ρ`. In the space of
the batch, that part of a step is `Rᵀ(RRᵀ + λI)⁻¹ρ`, and nothing in it is divided by `λ`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.pieces import PIECE, sum_in_pieces, total
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation import modes
from jaxcurv._estimation.rows import RowSource
from jaxcurv._matrices import outer
from jaxcurv._matrices.gradients import Gradients
from jaxcurv.optim.inputs import Named


class System(Protocol):
    """What the optimizer needs of the matrix. Vectors and results are the same on all replicas."""

    def multiply(self, v: Named) -> Named:
        """`G v`."""

    def magnitude(self, v: Named) -> Array:
        """The trace, or a stand-in for it that is measured along `v`."""

    def least_damping(self, magnitude: Array) -> Array:
        """The damping below which rounding errors would take over."""

    def damped(self, damping: Array) -> "System":
        """The same, ready to `solve` with this damping `λ`."""

    def solve(self, start: Named, gradient: "Gradient") -> Named:
        """`(G + λI)⁻¹ (g + λ · start)`, which is not finite if rounding made that indefinite."""


class Gradient(NamedTuple):
    """`g`, both `whole` and as `scale · Rᵀρ + rest`. `ρ` is `residuals`, or the losses' own."""

    whole: Named
    scale: Array
    rest: Named
    residuals: list[Array] | None = None


def plus(x: Named, c: Any, y: Named) -> Named:
    """`x + c · y`."""
    return {k: x[k] + (c * y[k]).astype(x[k].dtype) for k in x}


def times(number: Array, v: Named) -> Named:
    """`number · v`."""
    return {name: number.astype(x.dtype) * x for name, x in v.items()}


def dot(x: Named, y: Named) -> Array:
    """The inner product of two vectors."""
    return total(jnp.sum(x[name] * y[name]) for name in x)


def _sharded_as_given(method: Callable[..., Named]) -> Callable[..., Named]:
    """Leaves the sharding of the algebra to the compiler, and gives its result that of `v`."""
    return functools.wraps(method)(lambda self, v, *more: replicated(method, v)(self, v, *more))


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
        means = [source.by_example(x) for x in _means(source, axis_name)]
        return cls(rows, jnp.array(means, rows.dtype).reshape(-1, *rows.size), residuals)

    def block(self, index: Array, count: int) -> "Part":
        """Every `count`-th example from `index` on, with zeros past the last."""
        which = index + count * jnp.arange(math.ceil(self.rows.size[0] / count))
        rows, residuals = jax.tree.map(
            lambda x: x.at[which].get(mode="fill", fill_value=0), (self.rows, self.residuals)
        )
        return Part(rows, jnp.zeros((0, *rows.size), rows.dtype), residuals)

    def centred(self, axis_name: AxisName) -> Gradients:
        """The rows less their mean, if they can be held. Their kernel then cancels less."""
        if not len(self.means) or math.prod(self.rows.size) * self.rows.width > 4 * PIECE:
            return self.rows
        leaves = self.rows.leaves()
        for mean in self.means:
            centre = _sum(self.rows.combine(mean), axis_name)
            leaves = {k: x - jnp.tensordot(mean, centre[k], 0) for k, x in leaves.items()}
        return Gradients((), leaves, (), self.rows.shapes)


def _means(source: RowSource, axis_name: AxisName) -> list[Array]:
    """For a centred loss, `1/√Σw` at the real parts of its outputs, and at the imaginary ones."""
    if not source.mark.loss.centered:
        return []
    (outputs,), root = source.passes.outputs, source.root_weight
    unit = linalg.ratio(1, jnp.sqrt(_sum(jnp.sum(root**2), axis_name)))
    return [
        jnp.zeros_like(outputs, root.dtype).at[..., i].set(unit) for i in range(outputs.shape[-1])
    ]


def _sum(x: Any, axis_name: AxisName) -> Any:
    count = replicas.replica_count(axis_name)
    return jax.tree.map(lambda y: count * y, replicas.pmean(x, axis_name))


def _gather(x: Array, axis_name: AxisName) -> Array:
    """The replicas' arrays joined along their first axis, as a value that they all share."""
    if (count := replicas.replica_count(axis_name)) == 1:
        return replicas.pmean(x, axis_name)
    slots = jnp.zeros_like(x, shape=(count, *x.shape))
    slots = slots.at[replicas.replica_index(axis_name)].set(x)
    return lax.psum(slots, replicas.axis_names(axis_name)).reshape(-1, *x.shape[1:])


def _root(matrix: Array, damping: Array) -> Array:
    damped = matrix + jnp.diag(jnp.broadcast_to(damping, len(matrix)).astype(matrix.dtype))
    return lax.linalg.cholesky(damped, symmetrize_input=False)


def _solve(root: Array, v: Array) -> Array:
    return cho_solve((root, True), v.astype(root.dtype))


@trees.record
class BatchSpace:
    """Woodbury's identity: `(G + λI)⁻¹ (Rᵀρ + λv) = v + Rᵀ(RRᵀ + λI)⁻¹ (ρ − Rv)`.

    Attributes:
        rows: This replica's, for each marked loss.
        means: `(c, rows)`: the orthonormal directions that centring projects out.
        kernel: `RRᵀ`, centred. Each loss has a stretch of it, in which the replicas follow in turn.
        residuals: `ρ`, in the same order.
        trace: That of the kernel, before any centring of it.
        root: The Cholesky factor of the kernel with its `damping`.
    """

    rows: list[Gradients]
    means: Array
    kernel: Array
    residuals: Array
    trace: Array
    axis_name: AxisName = jax.tree.static()
    damping: Any = None
    root: Any = None

    @classmethod
    def of(cls, parts: list[Part], axis_name: AxisName, with_kernel: bool = True) -> "BatchSpace":
        rows, count = [part.centred(axis_name) for part in parts], replicas.replica_count(axis_name)
        residuals = _joined([part.residuals for part in parts], axis_name)
        means = jnp.zeros((0, len(residuals)), residuals.dtype)
        stops = np.cumsum([count * part.residuals.size for part in parts]).tolist()
        for part, stop in zip(parts, stops, strict=True):
            for own in part.means:
                mean = _gather(own.ravel(), axis_name)
                means = jnp.vstack(
                    [means, jnp.pad(mean, (stop - len(mean), len(residuals) - stop))]
                )
        kernel = _kernel(rows, axis_name) if with_kernel else jnp.zeros((0, 0))
        centred = _centre(means, _centre(means, kernel).T) if with_kernel and len(means) else kernel
        return cls(rows, means, centred, residuals, jnp.diagonal(kernel).sum(), axis_name)

    @_sharded_as_given
    def gradient(self, like: Named) -> Named:
        """`Rᵀρ`."""
        return self._backward(self.residuals)

    def is_centred(self) -> Array:
        """Whether centring leaves `ρ` as it is, as with the mean cost for a baseline."""
        lost = jnp.linalg.norm(linalg.einsum("cr,r->c", self.means, self.residuals))
        return lost <= jnp.finfo(lost.dtype).eps ** 0.4 * jnp.linalg.norm(self.residuals)

    def _forward(self, v: Named) -> Array:
        """`R v`."""
        products = [_gather(x.dot(v).ravel(), self.axis_name) for x in self.rows]
        count = replicas.replica_count(self.axis_name)
        return _centre(self.means, jnp.concatenate(products)) / math.sqrt(count)

    def _backward(self, u: Array) -> Named:
        """`Rᵀ u`."""
        count, index = (f(self.axis_name) for f in (replicas.replica_count, replicas.replica_index))
        u = replicas.vary(_centre(self.means, u) * math.sqrt(count), self.axis_name)
        stops = np.cumsum([count * math.prod(x.size) for x in self.rows])[:-1].tolist()
        pairs = zip(self.rows, jnp.split(u, stops), strict=True)
        own = [x.combine(y.reshape(count, *x.size)[index]) for x, y in pairs]
        return replicas.pmean(jax.tree.map(lambda *x: total(x), *own), self.axis_name)

    @_sharded_as_given
    def multiply(self, v: Named) -> Named:
        return self._backward(self._forward(v))

    def magnitude(self, v: Named) -> Array:
        return self.trace

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude

    def damped(self, damping: Array) -> "BatchSpace":
        return dataclasses.replace(self, damping=damping, root=_root(self.kernel, damping))

    @_sharded_as_given
    def solve(self, start: Named, gradient: Gradient) -> Named:
        v = {k: x + (gradient.rest[k] / self.damping).astype(x.dtype) for k, x in start.items()}
        own = gradient.residuals
        residuals = self.residuals if own is None else _joined(own, self.axis_name)
        misfit = gradient.scale * _centre(self.means, residuals) - self._forward(v)
        return plus(v, 1, self._backward(_solve(self.root, misfit)))


def _kernel(rows: list[Gradients], axis_name: AxisName) -> Array:
    axes = replicas.axis_names(axis_name)
    whole = jax.tree.map(lambda x: lax.all_gather(x, axes, tiled=True), rows) if axes else rows
    blocks: list[list[Array]] = [[] for _ in rows]
    for i, x in enumerate(rows):
        for j, y in enumerate(whole):
            own = None if j < i else x.kernel(y).reshape(math.prod(x.size), -1)
            blocks[i].append(blocks[j][i].T if own is None else _gather(own, axis_name))
    return jnp.block(blocks) / replicas.replica_count(axis_name)


def _joined(residuals: list[Array], axis_name: AxisName) -> Array:
    """Each loss's, from all replicas, as one vector."""
    joined = jnp.concatenate([_gather(x.ravel(), axis_name) for x in residuals])
    return joined / math.sqrt(replicas.replica_count(axis_name))


def _centre(means: Array, x: Array) -> Array:
    return x - linalg.einsum("cr,cs,s...->r...", means, means, x) if len(means) else x


@trees.record
class ParameterSpace:
    """`G` itself, over the parameters `names` in that order.

    If `guarded`, each diagonal entry is raised by enough to outweigh its own rounding. Parameters
    of very different scales then need no common damping, which would stall the small ones.
    """

    matrix: Array
    guarded: bool = jax.tree.static()
    names: tuple[str, ...] = jax.tree.static()
    root: Any = None

    def plus_diagonal(self, numbers: Named, like: Named) -> "ParameterSpace":
        """With a number added to the diagonal of some parameters, which are shaped `like` this."""
        parts = [jnp.full(like[k].size, numbers.get(k, 0), self.matrix.dtype) for k in self.names]
        return dataclasses.replace(self, matrix=self.matrix + jnp.diag(jnp.concatenate(parts)))

    def _apply(self, f: Callable[[Array], Array], v: Named) -> Named:
        stops = np.cumsum([v[name].size for name in self.names])[:-1].tolist()
        parts = jnp.split(f(trees.ravel(v, self.names)), stops)
        return {k: x.reshape(v[k].shape) for k, x in zip(self.names, parts, strict=True)}

    @_sharded_as_given
    def multiply(self, v: Named) -> Named:
        return self._apply(lambda x: linalg.einsum("ij,j->i", self.matrix, x), v)

    def magnitude(self, v: Named) -> Array:
        return jnp.diagonal(self.matrix).sum()

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps ** 3 * magnitude

    def damped(self, damping: Array) -> "ParameterSpace":
        guard = self.guarded * max(len(self.matrix), 32) * jnp.finfo(self.matrix.dtype).eps
        root = _root(self.matrix, damping + guard * jnp.diagonal(self.matrix))
        return dataclasses.replace(self, root=root)

    @_sharded_as_given
    def solve(self, start: Named, gradient: Gradient) -> Named:
        solve = functools.partial(_solve, self.root)
        return plus(start, 1, self._apply(solve, plus(gradient.whole, -1, self.multiply(start))))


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
    centres = [trees.ravel(_sum(source.passes.pull_back([x])[0], axis_name), names) for x in seeds]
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


@dataclasses.dataclass(frozen=True)
class MatrixFree:
    """Conjugate gradients, until the residual has shrunk by `tolerance` or for `iterations`.

    Given the `parts`, they start from a sweep over that many `blocks` of rows, which fits each
    exactly with the least change (Kaczmarz's method). That reaches the small eigenvalues at once.
    """

    multiply: Callable[[Named], Named]
    tolerance: float
    iterations: int
    parts: list[Part] = dataclasses.field(default_factory=list)
    blocks: int = 0
    axis_name: AxisName = None
    damping: Any = None

    def damped(self, damping: Array) -> "MatrixFree":
        return dataclasses.replace(self, damping=damping)

    def magnitude(self, v: Named) -> Array:
        if not self.parts:
            return linalg.ratio(dot(v, self.multiply(v)), dot(v, v))
        trace = replicated(lambda parts: total(x.rows.squared_norms().sum() for x in parts))
        return replicas.pmean(trace(self.parts), self.axis_name)

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude / max(self.blocks, 1)

    def _sweep(self, start: Named, parts: list[Part], scale: Array, damping: Array) -> Named:
        """The change that it makes to `start`."""
        zeros = jax.tree.map(jnp.zeros_like, start)

        def fit(index: Array, v: Named) -> Named:
            block = BatchSpace.of([x.block(index, self.blocks) for x in parts], self.axis_name)
            return block.damped(damping).solve(v, Gradient(zeros, scale, zeros))

        change = plus(lax.fori_loop(0, self.blocks, fit, start), -1, start)
        return jax.tree.map(lambda x: jnp.where(jnp.isfinite(dot(change, change)), x, 0), change)

    def solve(self, start: Named, gradient: Gradient) -> Named:
        damping, parts = self.damping, self.parts
        if parts and gradient.residuals:
            parts = [
                x._replace(residuals=y) for x, y in zip(parts, gradient.residuals, strict=True)
            ]

        def damped(v: Named) -> Named:
            return plus(self.multiply(v), damping, v)

        def unfinished(carry: tuple) -> Array:
            return (carry[0] < self.iterations) & (carry[1] > self.tolerance**2)

        # JAX's own solver fails under `shard_map` when the product closes over a replica's batch.
        def iterate(carry: tuple) -> tuple:
            count, size, solution, residual, search = carry
            rate = size / dot(search, image := damped(search))
            solution, residual = plus(solution, rate, search), plus(residual, -rate, image)
            left = dot(residual, residual)
            return count + 1, left, solution, residual, plus(residual, left / size, search)

        v = plus(gradient.whole, -1, self.multiply(start))
        zeros, length = jax.tree.map(jnp.zeros_like, v), jnp.sqrt(dot(v, v))
        if self.parts:
            change = replicated(self._sweep, start)(start, parts, gradient.scale, damping)
            share = linalg.ratio(dot(change, v), dot(change, image := damped(change)))
            start, v = plus(start, share, change), plus(v, -share, image)
        # At unit length, the inner products stay in range whatever the loss's scale.
        unit = plus(zeros, linalg.ratio(1, length), v)
        first = 0, dot(unit, unit), zeros, unit, unit
        return plus(start, length, lax.while_loop(unfinished, iterate, first)[2])
