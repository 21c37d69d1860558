"""Stacks of factors: `(stack, n, n)` where they are dense and `(stack, n)` where diagonal.

A factor that is kept as diagonal blocks of size `b` is `(stack, n, b)`: row `i` holds the columns
of its own block, from `b * (i // b)` on, and zeros past the last. Dense is the case `b == n`.

Accelerators multiply in TF32 or bfloat16 unless told otherwise, which can make a Gram matrix
indefinite. So every product here asks for full precision.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcurv._core.trees import promoting

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
# The rounding error of a Gram matrix's entries, in units of their last place.
ROUNDING = 4


@promoting
def statistics_dtype(*dtypes: DTypeLike) -> jnp.dtype:
    """The dtype for statistics of values of these dtypes: float32 at least."""
    return jnp.result_type(functools.reduce(jnp.promote_types, dtypes, jnp.dtype("float32")))


def gram(rows: Array, dense: bool) -> Array:
    """`Σxxᵀ`, or its diagonal, over rows of shape `(rows, stack, n)`."""
    if not dense:
        return jnp.sum(rows**2, 0)
    if rows.shape[1] == 1:
        return einsum("ri,rj->ij", rows[:, 0], rows[:, 0])[None]
    return einsum("rsi,rsj->sij", rows, rows)


class Cap(NamedTuple):
    """How much of a factor is kept: all of it up to `size`, then blocks of `size` or a diagonal."""

    size: int
    blocked: bool = False

    def shape(self, n: int) -> tuple[int, ...]:
        """The stored shape of one `n × n` factor."""
        return (n, min(n, self.size)) if n <= self.size or self.blocked else (n,)

    def gram(self, rows: Array) -> Array:
        """What is kept of `Σxxᵀ`, over rows of shape `(rows, stack, n)`."""
        n = rows.shape[-1]
        if n <= self.size or not self.blocked:
            return gram(rows, n <= self.size)
        parts = cut(rows, 2, self.size)
        return join(einsum("rski,rskj->skij", parts, parts), 1, n)


def is_blocked(factor: Array) -> bool:
    """Whether the factor is kept as several diagonal blocks."""
    return factor.ndim == 3 and factor.shape[2] < factor.shape[1]


def cut(x: Array, axis: int, size: int) -> Array:
    """Splits `axis` into blocks and their `size` entries, with zeros to fill the last."""
    x = jnp.pad(x, [(0, -n % size if i == axis else 0) for i, n in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])


def join(x: Array, axis: int, n: int) -> Array:
    """The inverse of `cut`, for an axis that had `n` entries."""
    return lax.slice_in_dim(lax.collapse(x, axis, axis + 2), 0, n, axis=axis)


def squares(factor: Array) -> Array:
    """The diagonal blocks of all matrices as one stack, with zeros to fill a short last one."""
    return cut(factor, 1, factor.shape[2]).reshape(-1, factor.shape[2], factor.shape[2])


def transpose(factor: Array) -> Array:
    """That of each matrix."""
    return factor if factor.ndim == 2 else from_squares(squares(factor).mT, factor)


def product(x: Array, y: Array) -> Array:
    """That of each pair of matrices, which are kept in the same form."""
    return x * y if x.ndim == 2 else from_squares(einsum("sij,sjk->sik", squares(x), squares(y)), x)


def to_squares(factor: Array) -> Array:
    """The diagonal blocks of all matrices, as one stack of square matrices to decompose.

    A short last block is filled up with a multiple of the identity above all its eigenvalues. So it
    stays definite, and the eigenvectors that belong to the factor come first.
    """
    if not is_blocked(factor):
        return factor
    _, n, size = factor.shape
    parts = cut(factor, 1, size)
    if n % size:
        above = 2 * trace(parts[:, -1])
        filling = jnp.diag(jnp.arange(size) >= n % size).astype(factor.dtype)[None]
        parts = parts.at[:, -1].add(jnp.where(above > 0, above, 1)[:, None, None] * filling)
    return parts.reshape(-1, size, size)


def from_squares(squares: Array, like: Array) -> Array:
    """The inverse of `to_squares(like)`, for matrices or for vectors such as their eigenvalues."""
    return squares.reshape(len(like), -1, *squares.shape[2:])[:, : like.shape[1]]


def _on_diagonal(factor: Array) -> Array:
    """True at the diagonal's entries, in shape `(1, n, b)`."""
    shape = (1, *factor.shape[1:])
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, 2))
    return (lax.rem(rows, jnp.int32(shape[2])) if is_blocked(factor) else rows) == columns


def diagonal(factor: Array) -> Array:
    """The diagonal of each matrix."""
    if is_blocked(factor):
        return jnp.where(_on_diagonal(factor), factor, 0).sum(2)
    if factor.ndim == 2:
        return factor
    # Unlike a gather, a slice needs no kernel for its indices.
    n = factor.shape[1]
    return lax.slice_in_dim(lax.collapse(factor, 1), 0, n * n, n + 1, 1)


def trace(factor: Array) -> Array:
    """The trace of each matrix."""
    return diagonal(factor).sum(1)


def scale(factor: Array, by: Array) -> Array:
    """Each matrix times its own number."""
    return factor * by.reshape(-1, *[1] * (factor.ndim - 1))


def add(x: Array, y: Array) -> Array:
    """The sum of two factors, dense if either is."""
    if x.ndim == y.ndim:
        return x + y
    dense, entries = (x, y) if x.ndim == 3 else (y, x)
    return dense + jnp.where(_on_diagonal(dense), entries[:, :, None], 0)


def ratio(x: ArrayLike, y: Array, otherwise: ArrayLike = 0.0) -> Array:
    """`x / y` where `y` is positive."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), otherwise)


def norm(x: Array, axis: int) -> Array:
    """The lengths along `axis`, even where their squares are out of range."""
    sizes = lax.stop_gradient(abs(x).sum(axis, keepdims=True))
    squares = jnp.sum((x / jnp.where(sizes > 0, sizes, 1)) ** 2, axis)
    return sizes.squeeze(axis) * jnp.sqrt(jnp.where(squares == 0, 1, squares))


def sandwich(left: Array, x: Array, right: Array, transpose: bool = False) -> Array:
    """`L X Rᵀ` for each matrix `X` of the stack, or `Lᵀ X R`."""
    return on_rows(left, on_columns(x, right, transpose), transpose)


def on_rows(left: Array, x: Array, transpose: bool = False) -> Array:
    """`L X` for each matrix `X` of the stack, or `Lᵀ X`."""
    if left.ndim == 2:
        return left[:, :, None] * x
    if is_blocked(left):
        parts = cut(left, 1, left.shape[2]), cut(x, 1, left.shape[2])
        y = einsum("skji,skjo->skio" if transpose else "skij,skjo->skio", *parts)
        return join(y, 1, x.shape[1])
    return einsum("sji,sjo->sio" if transpose else "sij,sjo->sio", left, x)


def on_columns(x: Array, right: Array, transpose: bool = False) -> Array:
    """`X Rᵀ` for each matrix `X` of the stack, or `X R`."""
    if right.ndim == 2:
        return x * right[:, None]
    if is_blocked(right):
        parts = cut(x, 2, right.shape[2]), cut(right, 1, right.shape[2])
        y = einsum("sikp,skpo->siko" if transpose else "sikp,skop->siko", *parts)
        return join(y, 2, x.shape[2])
    return einsum("sip,spo->sio" if transpose else "sip,sop->sio", x, right)


def rotate(rows: Array, basis: Array) -> Array:
    """The coordinates of rows `(..., stack, n)` along eigenvectors as `eigh` gives them."""
    x = rows.reshape(-1, *rows.shape[-2:])
    if is_blocked(basis):
        parts = cut(x, 2, basis.shape[2]), cut(basis, 1, basis.shape[2])
        return join(einsum("rski,skij->rskj", *parts), 2, x.shape[2]).reshape(rows.shape)
    if basis.ndim == 3 and len(basis) == 1:  # A CPU would transpose the rows, there and back.
        return einsum("ri,ij->rj", x[:, 0], basis[0]).reshape(rows.shape)
    return rows if basis.ndim == 2 else einsum("rsi,sij->rsj", x, basis).reshape(rows.shape)


def finite(matrix: Array) -> Array:
    """`matrix` with zeros for what is not finite, on which a TPU's `eigh` and `svd` never end."""
    return jnp.nan_to_num(matrix, posinf=0, neginf=0)


def each(f: Callable[[Array], Any], matrices: Array) -> Any:
    """A decomposition `f` of every matrix of a stack: in one batch, except on a CPU.

    There jaxlib splits a batch over XLA's threads and blocks one of them to wait. As many batches
    at once as there are threads then wait for ever.
    """
    if len(matrices) == 1:
        return jax.tree.map(lambda x: x[None], f(matrices[0]))
    one_by_one = functools.partial(lax.map, f)
    return lax.platform_dependent(matrices, cpu=one_by_one, default=jax.vmap(f))


@jax.custom_jvp
def _eigh(matrices: Array) -> tuple[Array, Array]:
    # A TPU's iteration never ends on a NaN.
    finite = jnp.isfinite(matrices).all((1, 2), keepdims=True)
    values, vectors = each(jnp.linalg.eigh, jnp.where(finite, matrices, 0))
    return jnp.where(finite[:, 0], values, jnp.nan), vectors


@_eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    """JAX's rule divides by the gaps between eigenvalues, and factors often repeat one.

    Here eigenvectors do not turn within such a space, which is right as long as it stays one.
    """
    values, vectors = _eigh(*primals)
    change = einsum("sji,sjk,skl->sil", vectors, (tangents[0] + tangents[0].mT) / 2, vectors)
    gaps = values[:, None] - values[:, :, None]
    apart = abs(gaps) > 16 * jnp.finfo(values.dtype).eps * abs(values).max(1)[:, None, None]
    turn = jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0) * change
    return (values, vectors), (jnp.diagonal(change, 0, 1, 2), einsum("sij,sjk->sik", vectors, turn))


@jax.jit
def eigh(factor: Array) -> tuple[Array, Array]:
    """Eigenvalues, which rounding must not leave negative, and eigenvectors."""
    if factor.ndim == 2:
        return factor, jnp.ones_like(factor)
    values, vectors = _eigh(to_squares(factor))
    values = from_squares(values, factor)
    # Only the value is rounded up: an eigenvalue of zero may well be about to grow.
    return values - lax.stop_gradient(jnp.minimum(values, 0)), from_squares(vectors, factor)


def split_damping(mean_a: Array, mean_g: Array, damping: ArrayLike) -> tuple[Array, Array]:
    """Shares `damping` between two factors in proportion to their mean eigenvalues."""
    # A layer that no gradient reached has a zero factor; an even split keeps it finite.
    reached = (mean_a > 0) & (mean_g > 0)
    pi = jnp.sqrt(jnp.where(reached, mean_a, 1)) / jnp.sqrt(jnp.where(reached, mean_g, 1))
    return jnp.sqrt(damping) * pi, jnp.sqrt(damping) / pi
