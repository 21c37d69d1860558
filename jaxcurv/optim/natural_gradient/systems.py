"""One batch's Gauss-Newton matrix `G = RᵀR`, in the forms in which `G + λI` is factorised.

`R` has a row for each output of each example, and a column for each parameter. The smaller of `RRᵀ`
and `RᵀR` is factorised.

Squared errors and scores have the gradient `Rᵀρ`, for their weighted residuals `ρ`. In the space of
the batch, that part of a step is `Rᵀ(RRᵀ + λI)⁻¹ρ`, and nothing in it is divided by `λ`.

A vector has all the parameters' entries in one array, which compiles far sooner than a pytree.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxcurv._core import linalg, replicas, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.sharding import replicated
from jaxcurv._matrices.gradients import Gradients
from jaxcurv.optim.natural_gradient.parts import Part

# Rounding errs in proportion to each row's own scale, so the diagonal is raised by this many `eps`.
_GUARD = 8


class System(Protocol):
    """What the optimizer needs of the matrix. Vectors and results are the same on all replicas."""

    def curvature(self, v: Array) -> Array:
        """`vᵀG v`."""

    def magnitude(self, v: Array) -> Array:
        """The trace, or a stand-in for it that is measured along `v`."""

    def least_damping(self, magnitude: Array) -> Array:
        """The damping below which rounding errors would take over."""

    def damped(self, damping: Array) -> "System":
        """The same, ready to `solve` with this damping `λ`."""

    def solve(self, start: Array, gradient: "Gradient") -> Array:
        """`(G + λI)⁻¹ (g + λ · start)`, which is not finite if rounding made that indefinite."""


class Gradient(NamedTuple):
    """`g`, both `whole` and as `scale · Rᵀρ + rest`. `ρ` is `residuals`, or the losses' own."""

    whole: Array
    scale: Array
    rest: Array
    residuals: list[Array] | None = None


def dot(x: Array, y: Array) -> Array:
    """The inner product of two vectors."""
    return jnp.sum(x * y)


def dots(*pairs: tuple[Array, Array]) -> Array:
    """That of each pair, from one sum, which compiles sooner than one for each."""
    return jnp.stack([x * y for x, y in pairs]).sum(1)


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

    @replicated
    def gradient(self) -> Array:
        """`Rᵀρ`."""
        return self._backward(self.residuals)

    def is_centred(self) -> Array:
        """Whether centring leaves `ρ` as it is, as with the mean cost for a baseline."""
        lost = jnp.linalg.norm(linalg.einsum("cr,r->c", self.means, self.residuals))
        return lost <= jnp.finfo(lost.dtype).eps ** 0.4 * jnp.linalg.norm(self.residuals)

    def _forward(self, v: Array) -> Array:
        """`R v`."""
        own = (x.dot(trees.unravel(v, dict(x.shapes))).ravel() for x in self.rows)
        products = [_gather(x, self.axis_name) for x in own]
        count = replicas.replica_count(self.axis_name)
        return _centre(self.means, jnp.concatenate(products)) / math.sqrt(count)

    def _backward(self, u: Array) -> Array:
        """`Rᵀ u`."""
        count, index = (f(self.axis_name) for f in (replicas.replica_count, replicas.replica_index))
        u = replicas.vary(_centre(self.means, u) * math.sqrt(count), self.axis_name)
        stops = np.cumsum([count * math.prod(x.size) for x in self.rows])[:-1].tolist()
        pairs = zip(self.rows, jnp.split(u, stops), strict=True)
        own = (x.combine(y.reshape(count, *x.size)[index]) for x, y in pairs)
        names = dict(self.rows[0].shapes)
        return replicas.pmean(total(trees.ravel(x, names) for x in own), self.axis_name)

    @replicated
    def curvature(self, v: Array) -> Array:
        return jnp.sum(self._forward(v) ** 2)

    def magnitude(self, v: Array) -> Array:
        return self.trace

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps * magnitude

    def damped(self, damping: Array) -> "BatchSpace":
        guard = _GUARD * jnp.finfo(self.kernel.dtype).eps * jnp.diagonal(self.kernel)
        return dataclasses.replace(self, damping=damping, root=_root(self.kernel, damping + guard))

    @replicated
    def solve(self, start: Array, gradient: Gradient) -> Array:
        v = start + (gradient.rest / self.damping).astype(start.dtype)
        own = gradient.residuals
        residuals = self.residuals if own is None else _joined(own, self.axis_name)
        misfit = gradient.scale * _centre(self.means, residuals) - self._forward(v)
        return v + self._backward(_solve(self.root, misfit)).astype(v.dtype)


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
    """`G` itself.

    If `guarded`, each diagonal entry is raised by enough to outweigh its own rounding. Parameters
    of very different scales then need no common damping, which would stall the small ones.
    """

    matrix: Array
    guarded: bool = jax.tree.static()
    root: Any = None

    def curvature(self, v: Array) -> Array:
        return dot(v, linalg.einsum("ij,j->i", self.matrix, v))

    def magnitude(self, v: Array) -> Array:
        return jnp.diagonal(self.matrix).sum()

    def least_damping(self, magnitude: Array) -> Array:
        return jnp.finfo(magnitude.dtype).eps ** 3 * magnitude

    def damped(self, damping: Array) -> "ParameterSpace":
        guard = self.guarded * max(len(self.matrix), 32) * jnp.finfo(self.matrix.dtype).eps
        root = _root(self.matrix, damping + guard * jnp.diagonal(self.matrix))
        return dataclasses.replace(self, root=root)

    def solve(self, start: Array, gradient: Gradient) -> Array:
        left = gradient.whole - linalg.einsum("ij,j->i", self.matrix, start)
        return start + _solve(self.root, left).astype(start.dtype)
