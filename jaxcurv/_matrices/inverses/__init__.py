"""The inverse of a matrix plus a diagonal, `A = H + Λ`, factorised once. Each form has a file."""

import abc
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import kernels, linalg
from jaxcurv._core.pieces import map_alone, total
from jaxcurv._core.sharding import replicated
from jaxcurv._matrices.gradients import Gradients

Vector = dict[str, Array]
# Each parameter's part of several vectors, which run along a leading axis.
Vectors = dict[str, Array]
# `Λ`: one number, or for each parameter a number or an array of its shape. Where it is infinite,
# the entry is a constant, and the inverse is that over the others.
Shift = Array | dict[str, Array]

# The most numbers that vectors which are solved together hold by default: 256 MiB in float32.
BUDGET = 2**26


def shift_of(shift: Shift, name: str) -> Array:
    """That of one parameter."""
    return shift[name] if isinstance(shift, dict) else shift


def log_of_finite(x: Array) -> Array:
    """`Σ log x` over the finite entries."""
    return jnp.log(jnp.where(jnp.isinf(x), 1, x)).sum()


def inner(x: Array, y: Array) -> Array:
    """The inner products between two stacks of arrays."""
    x, y = x.reshape(len(x), -1), y.reshape(len(y), -1)
    # A plain sum fuses with what made its terms.
    return jnp.sum(x * y, 1)[None] if len(x) == 1 else linalg.einsum("kp,lp->kl", x, y)


def spelled_out(rows: Gradients, limit: int | None = None) -> Iterator[Vectors]:
    """The examples' whole gradients in their first pass, at most `limit` at a time."""
    limit = limit or max(BUDGET // rows.width, 1)
    count = rows.size[0]
    size = math.ceil(count / math.ceil(count / limit))
    return (_spell_out(rows, start, min(size, count - start)) for start in range(0, count, size))


@kernels.jit(static_argnums=2)
def _spell_out(rows: Gradients, start: int, size: int) -> Vectors:
    def leaves(rows: Gradients, start: Array) -> Vectors:
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)
        return {name: x[:, 0] for name, x in part.leaves().items()}

    return replicated(leaves)(rows, start)


@kernels.jit
def _pairs(x: Vectors, y: Vectors) -> Array:
    return total((x[k] * y[k]).reshape(len(x[k]), -1).sum(1) for k in x)


class Inverse(abc.ABC):
    """`A⁻¹` over some parameters. Its methods compile themselves."""

    @property
    def singular(self) -> Array | bool:
        """Whether `A` is seen to be singular, to within rounding."""
        return False

    @abc.abstractmethod
    def solve(self, vectors: Vectors) -> Vectors:
        """`A⁻¹v` for each vector."""

    def lengths(self, rows: Gradients) -> Array:
        """`gᵀA⁻¹g` for each example's one gradient."""
        return jnp.concatenate([_pairs(x, self.solve(x)) for x in spelled_out(rows)])


class Definite(Inverse):
    """An inverse that has a root, `A⁻¹ = WWᵀ`, and so is a covariance. It is a pytree."""

    @abc.abstractmethod
    def root(self, v: Vector) -> Vector:
        """`W v`, which turns standard normal noise into a draw."""

    @abc.abstractmethod
    def diagonal(self) -> Vector:
        """That of `A⁻¹`."""

    @abc.abstractmethod
    def logdet(self) -> Array:
        """That of `A`."""

    @abc.abstractmethod
    def log_ratio(self) -> Array:
        """`logdet(I + Λ⁻¹H)`, without the cancellation of `logdet A − logdet Λ`."""

    def whiten(self, v: Vector) -> Vector:
        """`Wᵀv`."""

        def root(x: Vector) -> Vector:
            return {name: y.astype(v[name].dtype) for name, y in self.root(x).items()}

        return jax.linear_transpose(root, v)(v)[0]

    @kernels.jit
    def solve(self, vectors: Vectors) -> Vectors:
        # One at a time keeps a product's operands in the cache, and spares transposing them.
        return lax.map(lambda v: self.root(self.whiten(v)), vectors)

    def quadratic(self, rows: Gradients) -> Array:
        """`J A⁻¹ Jᵀ` for each example's rows `J`: `(n, k, k)`."""

        def one(example: Gradients) -> Array:
            whitened = jax.vmap(self.whiten)({k: x[0] for k, x in example.leaves().items()})
            return total(inner(x, x) for x in whitened.values())

        return map_alone(one, rows, rows.size[1] * rows.width)

    @kernels.jit
    def lengths(self, rows: Gradients) -> Array:
        return replicated(type(self).quadratic)(self, rows)[:, 0, 0]
