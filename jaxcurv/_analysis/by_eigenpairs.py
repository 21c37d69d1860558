"""The curvatures of `laplace` that are eigenpairs: all of them, or the leading ones."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._analysis import accuracy
from jaxcurv._analysis.fitting import Fitted, Fitting
from jaxcurv._analysis.likelihood import Likelihood
from jaxcurv._core import checks, jacobi, kernels, linalg, trees
from jaxcurv._core.trees import Bundle
from jaxcurv._matrices.low_rank import LowRank
from jaxcurv._matrices.restricted import Restricted
from jaxcurv._operators.operators import fisher, hessian

# Up to this many parameters, a second pass makes the small eigenvalues accurate.
REFINED = 512
# The passes over the data that find a low-rank matrix.
_POWER_STEPS = 4

_times = functools.partial(linalg.einsum, "ij,jk->ik")


def full(fitting: Fitting) -> Fitted:
    """The whole matrix."""
    return _leading(fitting, 0)


def low_rank(fitting: Fitting) -> Fitted:
    """Its leading `rank` eigenpairs, by subspace iteration."""
    return _leading(fitting, checks.positive_integer("rank", fitting.rank))


def _leading(fitting: Fitting, rank: int) -> Fitted:
    space, names, max_size = fitting.problem.space, fitting.problem.names, fitting.max_size
    size = space.size_of(names)
    # Spare vectors make the wanted ones converge sooner.
    width = min(2 * rank + 10, size) if rank else size
    if width * size > checks.positive_integer("max_size", max_size) ** 2:
        what = f'curvature="low_rank" with rank={rank}' if rank else 'curvature="full"'
        cheaper = "a smaller rank" if rank else '"low_rank"'
        raise ValueError(
            f"{what} would build a {width:,} × {size:,} matrix of "
            f"{width * size * space.dtype.itemsize / 2**30:,.1f} GiB, and max_size={max_size:,}. "
            f'Use curvature="kfac" or {cheaper}, or select the last layer with wrt.'
        )

    products = functools.partial(_all_products, fitting)
    if width < size:
        key = jax.random.key(0) if fitting.key is None else fitting.key
        found = jax.random.normal(key, (width, size), space.dtype)
        for _ in range(_POWER_STEPS):
            found = products(basis := _orthonormal(found))
        values, vectors = _nystrom(basis, found)
        rounding = jnp.zeros(())
    elif size > REFINED:
        values, vectors, rounding = _decomposed(products(None))
    else:
        scales, _, rotation = _scaled_eigenpairs(products(jnp.eye(size, dtype=space.dtype)))
        values, vectors, rounding = _refined(scales, rotation, products(rotation / scales[None]))
    if 0 < rank < size:
        # Woodbury's identity subtracts from the prior's variance what the data explain.
        lost = jnp.finfo(values.dtype).eps / 4 / accuracy.TOLERANCE * values[0]
        values, vectors, rounding = values[:rank], vectors[:rank], jnp.maximum(rounding, lost)
    parts = {k: x.reshape(len(x), -1) for k, x in space.split(vectors, names).items()}
    return Fitted(
        LowRank(parts, values, space), rounding, functools.partial(_shares, values, vectors)
    )


def _all_products(fitting: Fitting, rows: Array | None) -> Array:
    found = fitting.run(_products, fitting.others, rows)
    if fitting.previous is None:
        return found
    return found + _of_matrix(Restricted(fitting.previous, fitting.problem.names), rows)


def _shares(values: Array, vectors: Array, fittings: list[Fitting]) -> Array:
    """Each part's matrix in the basis in which the whole is the identity, stacked."""
    basis = linalg.ratio(vectors, jnp.sqrt(values)[:, None])
    return _normalized(basis, jnp.stack([_all_products(x, basis) for x in fittings]))


@kernels.jit
def _normalized(basis: Array, products: Array) -> Array:
    """Where the whole is mostly rounding, the shares must still be positive and add up to it."""
    values, vectors = jnp.linalg.eigh(linalg.einsum("kip,jp->kij", products, basis))
    roots = vectors * jnp.sqrt(jnp.maximum(values, jnp.finfo(values.dtype).eps))[:, None]
    # The nearest matrix with orthonormal rows has blocks whose Gram matrices add up to 1.
    left, _, right = jnp.linalg.svd(jnp.hstack(roots), full_matrices=False)
    blocks = _times(left, right).reshape(len(basis), len(roots), -1)
    return linalg.einsum("ikp,jkp->kij", blocks, blocks)


@trees.jit_arrays
def _products(
    call: Bundle, others: bool, rows: Array | None, *batch: Any, key: Array | None = None
) -> Array:
    options, params = call.open()
    settings = {"mode": options.mode, "num_samples": options.num_samples, "wrt": options.wrt}
    matrix = fisher(options.loss_fn, params, *batch, key=key, **settings)
    if others:
        rest = jax.tree_util.Partial(Likelihood.others, options.loss_fn)
        matrix += hessian(rest, params, *batch, wrt=options.wrt)
    return Restricted(matrix, tuple(options.selected(params))).products(rows)


_of_matrix = kernels.jit(Restricted.products)


def _eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues of a positive semi-definite matrix, descending, and its vectors as rows."""
    values, vectors = jnp.linalg.eigh(matrix)
    return jnp.maximum(values[::-1], 0), vectors.T[::-1]


@kernels.jit
def _decomposed(matrix: Array) -> tuple[Array, Array, Array]:
    values, vectors = _eigenpairs(matrix)
    return values, vectors, accuracy.of_eigenpairs(matrix[None], values[None], vectors.T[None])[0]


@kernels.jit
def _scaled_eigenpairs(matrix: Array, least: Any = 0.0) -> tuple[Array, Array, Array]:
    """`d = √diag`, and the eigenpairs of `matrix / ddᵀ`, which no parameter's unit affects."""
    scales = jnp.sqrt(jnp.maximum(jnp.diagonal(matrix), least))
    scales = jnp.where(scales > 0, scales, 1)
    return scales, *_eigenpairs(matrix / scales[:, None] / scales[None])


@kernels.jit
def _refined(scales: Array, rotation: Array, products: Array) -> tuple[Array, Array, Array]:
    """The eigenpairs of `H = JᵀJ` as accurately as from `J`, given `BH`; `B = rotation / scales`.

    A product's error is relative to `‖Jv‖`, which is small for the later rows of `B`. So `BHBᵀ`,
    read from its lower triangle, has small entries that are accurate, and so has its root.
    """
    eps, basis = jnp.finfo(scales.dtype).eps, rotation / scales[None]
    inner = jnp.tril(_times(products, basis.T))
    own, values, vectors = _scaled_eigenpairs(inner + jnp.tril(inner, -1).T, 32 * eps)
    root = _times(jnp.sqrt(values)[:, None] * vectors * own[None], rotation) * scales[None]
    # With its columns in falling order, a triangle keeps its small singular values.
    lengths = jnp.linalg.norm(root, axis=0)
    order = jnp.argsort(-lengths)
    lower = jnp.linalg.qr(root[:, order], mode="r").T

    def checked(left: Array, singular: Array) -> tuple[Array, Array, Array, Array]:
        vectors = left.T[:, jnp.argsort(order)]
        images = _times(root, vectors.T)
        noise = 8 * eps * jnp.linalg.norm(vectors * lengths[None], axis=1)
        errors = abs(_times(images.T, images) - jnp.diag(singular**2))
        expected = (noise + eps**0.5 * singular)[:, None] * (noise + singular)[None]
        spoilt = jnp.any(errors > 16 * (expected + expected.T))
        errors += jnp.diag(noise * (noise + singular / 4))
        return singular**2, vectors, accuracy.least_shift(singular**2, errors), spoilt

    # LAPACK's SVD of such a triangle is accurate, and a TPU's is not.
    found = checked(*jnp.linalg.svd(lower)[:2])
    return lax.cond(
        found[3], lambda: checked(*jacobi.left_vectors(lax.stop_gradient(lower))), lambda: found
    )[:3]


@kernels.jit
def _orthonormal(rows: Array) -> Array:
    """Orthonormal rows that span `rows`."""
    return jnp.linalg.qr(rows.T)[0].T


@kernels.jit
def _nystrom(basis: Array, products: Array) -> tuple[Array, Array]:
    """The eigenpairs of `HQ (QᵀHQ)⁺ QᵀH`, from the rows `Qᵀ` and `QᵀH`.

    This is Nyström's approximation (Halko, Martinsson and Tropp, 2011, section 5.4). It never
    exceeds `H`, and equals it if `QᵀHQ` has the rank of `H`.
    """
    values, vectors = _eigenpairs(_times(basis, products.T))
    kept = jnp.where(values > 8 * jnp.finfo(values.dtype).eps * values[0], values, 0)
    root = linalg.einsum("i,ij,jp->ip", linalg.ratio(1, jnp.sqrt(kept)), vectors, products)
    _, singular, rows = jnp.linalg.svd(root, full_matrices=False)
    return singular**2, rows
