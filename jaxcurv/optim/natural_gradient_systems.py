"""One batch's Gauss-Newton matrix `G = RᵀR`, in the three forms in which `G + λI` is solved.

`R` has a row for each output of each example, and a column for each parameter. The smaller of `RRᵀ`
and `RᵀR` is factorised. If both are too large, conjugate gradients need only products with `G`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxcurv._core import linalg, replicas
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._estimation.rows import Gradients, RowSource
from jaxcurv._matrices import outer

Named = dict[str, Array]
_STATIC = {"static": True}


class System(Protocol):
    """What the optimizer needs of the matrix. Vectors and results are the same on all replicas."""

    def multiply(self, v: Named) -> Named:
        """`G v`."""

    def magnitude(self, v: Named) -> Array:
        """The trace, or a stand-in for it that is measured along `v`."""

    def least_damping(self, magnitude: Array) -> Array:
        """The damping below which rounding errors would take over."""

    def solve(self, v: Named, damping: Array) -> Named:
        """`(G + damping · I)⁻¹ v`, which is not finite if rounding has made that indefinite."""


def dot(x: Named, y: Named) -> Array:
    """The inner product of two vectors."""
    return outer.total(jnp.sum(x[name] * y[name]) for name in x)


def _sharded_as_given(method: Callable[..., Named]) -> Callable[..., Named]:
    """Leaves the sharding of the algebra to the compiler, and gives its result that of `v`."""
    return functools.wraps(method)(lambda self, v, *more: replicated(method, v)(self, v, *more))


class Part(NamedTuple):
    """This replica's rows of one marked loss.

    Attributes:
        rows: Of size `(n, k)`.
        means: `(c, n, k)`: unit vectors, over all replicas, along which centring removes the rows.
    """

    rows: Gradients
    means: Array

    @classmethod
    def of(cls, source: RowSource, axis_name: AxisName) -> "Part":
        rows, mark = source.rows(), source.mark
        if not mark.loss.centered:
            return cls(rows, jnp.zeros((0, *rows.size), rows.dtype))
        # One vector for the real parts and one for the imaginary, whose passes alternate.
        parts = mark.emit.inputs[0].shape[-1]
        root = jnp.moveaxis(jnp.atleast_1d(source.root_weight), mark.example_axis or 0, 0)
        root = root.reshape(1, rows.size[0], -1, 1).astype(rows.dtype)
        root *= linalg.ratio(1, jnp.sqrt(_sum(jnp.sum(root**2), axis_name)))
        means = root * np.eye(parts, dtype=rows.dtype)[:, None, None]
        return cls(rows, means.reshape(parts, *rows.size))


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


def _solve(matrix: Array, damping: Array) -> Callable[[Array], Array]:
    damped = matrix + jnp.diag(jnp.broadcast_to(damping, len(matrix)).astype(matrix.dtype))
    root = lax.linalg.cholesky(damped, symmetrize_input=False)
    return lambda v: cho_solve((root, True), v.astype(root.dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BatchSpace:
    """Woodbury's identity: `(RᵀR + λI)⁻¹ = (I - Rᵀ(RRᵀ + λI)⁻¹R) / λ`.

    Attributes:
        rows: This replica's, for each marked loss.
        means: `(c, rows)`: the orthonormal directions that centring projects out.
        kernel: `RRᵀ`, centred. Each loss has a stretch of it, in which the replicas follow in turn.
        trace: That of the kernel before centring.
    """

    rows: list[Gradients]
    means: Array
    kernel: Array
    trace: Array
    axis_name: AxisName = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, parts: list[Part], axis_name: AxisName) -> "BatchSpace":
        axes, rows = replicas.axis_names(axis_name), [part.rows for part in parts]
        whole = jax.tree.map(lambda x: lax.all_gather(x, axes, tiled=True), rows) if axes else rows
        blocks: list[list[Array]] = [[] for _ in rows]
        for i, x in enumerate(rows):
            for j, y in enumerate(whole):
                own = None if j < i else x.kernel(y).reshape(math.prod(x.size), -1)
                blocks[i].append(blocks[j][i].T if own is None else _gather(own, axis_name))
        kernel = jnp.block(blocks) / replicas.replica_count(axis_name)
        means = jnp.zeros((0, len(kernel)), kernel.dtype)
        stops = np.cumsum([len(block[0]) for block in blocks]).tolist()
        for part, stop in zip(parts, stops, strict=True):
            for own in part.means:
                mean = _gather(own.ravel(), axis_name)
                means = jnp.vstack([means, jnp.pad(mean, (stop - len(mean), len(kernel) - stop))])
        centred = _centre(means, _centre(means, kernel).T) if len(means) else kernel
        return cls(rows, means, centred, jnp.diagonal(kernel).sum(), axis_name)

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
        return replicas.pmean(jax.tree.map(lambda *x: outer.total(x), *own), self.axis_name)

    @_sharded_as_given
    def multiply(self, v: Named) -> Named:
        return self._backward(self._forward(v))

    def magnitude(self, v: Named) -> Array:
        return self.trace

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude

    @_sharded_as_given
    def solve(self, v: Named, damping: Array) -> Named:
        spanned = self._backward(_solve(self.kernel, damping)(self._forward(v)))
        return {name: (x - spanned[name]) / damping for name, x in v.items()}


def _centre(means: Array, x: Array) -> Array:
    return x - linalg.einsum("cr,cs,s...->r...", means, means, x) if len(means) else x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ParameterSpace:
    """`G` itself, over the parameters `names` in that order.

    If `guarded`, each diagonal entry is raised by enough to outweigh its own rounding. Parameters
    of very different scales then need no common damping, which would stall the small ones.
    """

    matrix: Array
    guarded: bool = dataclasses.field(metadata=_STATIC)
    names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, parts: list[Part], axis_name: AxisName, guarded: bool) -> "ParameterSpace":
        names = tuple(name for name, _ in parts[0].rows.shapes)
        matrix = outer.total(_gram(part, names, axis_name) for part in parts)
        return cls(replicas.pmean(matrix, axis_name), guarded, names)

    def _apply(self, f: Callable[[Array], Array], v: Named) -> Named:
        stops = np.cumsum([v[name].size for name in self.names])[:-1].tolist()
        parts = jnp.split(f(_ravel(v, self.names)), stops)
        return {k: x.reshape(v[k].shape) for k, x in zip(self.names, parts, strict=True)}

    @_sharded_as_given
    def multiply(self, v: Named) -> Named:
        return self._apply(lambda x: linalg.einsum("ij,j->i", self.matrix, x), v)

    def magnitude(self, v: Named) -> Array:
        return jnp.diagonal(self.matrix).sum()

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps ** 3 * magnitude

    @_sharded_as_given
    def solve(self, v: Named, damping: Array) -> Named:
        guard = self.guarded * max(len(self.matrix), 32) * jnp.finfo(self.matrix.dtype).eps
        return self._apply(_solve(self.matrix, damping + guard * jnp.diagonal(self.matrix)), v)


def _ravel(v: Named, names: tuple[str, ...]) -> Array:
    return jnp.concatenate([v[name].ravel() for name in names])


def _gram(part: Part, names: tuple[str, ...], axis_name: AxisName) -> Array:
    """This replica's centred `RᵀR`, from a piece of the examples at a time."""
    centres = [_ravel(_sum(part.rows.combine(x), axis_name), names) for x in part.means]
    examples, passes = part.rows.size
    width = sum(math.prod(shape) for _, shape in part.rows.shapes)

    def piece(start: Any, size: int) -> Array:
        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size)

        rows = jax.tree.map(cut, part.rows).flat()
        for mean, centre in zip(part.means, centres, strict=True):
            rows -= cut(mean).reshape(-1, 1) * centre[None]
        columns = rows.T
        return outer.products(columns, columns)

    return outer.sum_in_pieces(piece, examples, passes * width)


@dataclasses.dataclass(frozen=True)
class MatrixFree:
    """Conjugate gradients, until the residual has shrunk by `tolerance` or for `iterations`."""

    multiply: Callable[[Named], Named]
    tolerance: float
    iterations: int

    def magnitude(self, v: Named) -> Array:
        return linalg.ratio(dot(v, self.multiply(v)), dot(v, v))

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude

    def solve(self, v: Named, damping: Array) -> Named:
        # JAX's own solver fails under `shard_map` when the product closes over a replica's batch.
        def plus(x: Named, c: Array, y: Named) -> Named:
            return {k: x[k] + c.astype(x[k].dtype) * y[k] for k in x}

        def unfinished(carry: tuple) -> Array:
            return (carry[0] < self.iterations) & (carry[1] > self.tolerance**2)

        def iterate(carry: tuple) -> tuple:
            count, size, solution, residual, search = carry
            image = plus(self.multiply(search), damping, search)
            rate = size / dot(search, image)
            solution, residual = plus(solution, rate, search), plus(residual, -rate, image)
            left = dot(residual, residual)
            return count + 1, left, solution, residual, plus(residual, left / size, search)

        # At unit length, the inner products stay in range whatever the loss's scale.
        zeros, length = jax.tree.map(jnp.zeros_like, v), jnp.sqrt(dot(v, v))
        unit = plus(zeros, linalg.ratio(1, length), v)
        start = 0, dot(unit, unit), zeros, unit, unit
        return plus(zeros, length, lax.while_loop(unfinished, iterate, start)[2])
