"""`block_size` keeps the diagonal blocks of the dense factors, and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcurv
from jaxcurv._core import linalg
from jaxcurv._matrices.display import memory
from tests.dense_answers import arrays, assert_close, dense_factors, gauss_newton, l2, normal

pytestmark = pytest.mark.usefixtures("x64")

PARAMS, X = arrays(b=(5,), w=(6, 5)), normal(9, 2, 6)


def model(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ normal(5, 2)


def same_block(size):
    """Whether two of the entries of `PARAMS` share a block of `A` and one of `G`."""
    rows, columns = np.r_[[6] * 5, np.arange(30) // 5] // size, np.arange(35) % 5 // size
    return (rows[:, None] == rows) & (columns[:, None] == columns)


@pytest.mark.parametrize(("n", "size"), [(7, 3), (6, 2), (5, 1), (4, 4)])
def test_algebra_is_that_of_the_block_diagonal_matrix(n, size):
    rows, x, block = normal(9, 2, n), normal(2, n, n), np.arange(n) // size
    rows[:, 1, -1] = 0
    dense = np.einsum("rsi,rsj->sij", rows, rows) * (block[:, None] == block)

    @jax.jit
    def algebra():
        factor = linalg.Cap(size, blocked=True).gram(rows)
        values, basis = linalg.eigh(factor)
        inner = values[:, :, None] * linalg.sandwich(basis, x, basis, transpose=True)
        norms = jnp.sum(linalg.rotate(rows, basis) ** 2, 0)
        products = linalg.sandwich(factor, x, factor), linalg.sandwich(basis, inner, basis)
        return linalg.trace(factor), jnp.sort(values), jnp.sort(norms), *products

    values = np.linalg.eigvalsh(dense)
    assert_close(algebra(), (values.sum(1), values, values, dense @ x @ dense, dense @ x))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_factors_are_the_dense_ones_within_blocks(sharing):
    whole = dense_factors(l2(model), PARAMS, X, sharing=sharing)
    options = {"sharing": sharing, "block_size": 3, "max_factor_size": 4, "strict": True}
    assert_close(dense_factors(l2(model), PARAMS, X, **options), whole * same_block(3))


def test_tied_weights_with_a_bias():
    def tied(p, x):
        return jnp.tanh(x @ p["w"] + p["b"]) @ p["w"].T

    whole = dense_factors(l2(tied), PARAMS, X[:, 0], mode="empirical")
    blocked = dense_factors(l2(tied), PARAMS, X[:, 0], mode="empirical", block_size=6)
    assert_close(blocked, whole * same_block(6))


def test_optimizer_inverts_the_blocks():
    options, grads = {"mode": "exact", "block_size": 3}, arrays(w=(6, 5), b=(5,))
    tx = jaxcurv.scale_by_kfac(l2(model), (X,), damping=0.0, **options)
    update = jax.jit(lambda: tx.update(grads, tx.init(PARAMS), PARAMS, loss_args=(X,))[0])()
    matrix = dense_factors(l2(model), PARAMS, X, **options)
    assert_close(matrix @ ravel_pytree(update)[0], ravel_pytree(grads)[0], 1e-7)


def test_ekfac_has_the_fishers_curvature_along_its_eigenvectors():
    ekfac = jax.jit(lambda: jaxcurv.ekfac(l2(model), PARAMS, X, block_size=3).to_dense())()
    values, vectors = np.linalg.eigh(ekfac)
    assert not np.any(np.asarray(ekfac) * ~same_block(3))
    assert_close(values, np.diag(vectors.T @ gauss_newton(model, PARAMS, X) @ vectors), 1e-7)


@pytest.mark.parametrize("size", [0, 2.5, True, "8"])
def test_block_size_must_be_a_positive_integer(size):
    with pytest.raises(ValueError, match="block_size"):
        jaxcurv.kfac(l2(model), (X,), block_size=size)


def test_describe_foretells_the_state_and_how_to_shrink_it():
    def adapted(p, x):
        return x @ p["down"] @ p["up"]

    shapes = {"down": (768, 8), "up": (8, 2304)}
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    x = jax.ShapeDtypeStruct((4, 768), "float32")
    whole, blocked = (
        jax.tree.leaves(jax.eval_shape(jaxcurv.kfac(l2(adapted), (x,), block_size=n).init, params))
        for n in (None, 32)
    )
    assert sum(x.size for x in blocked) < 10 * 8 * (768 + 2304)
    table = repr(jaxcurv.describe(l2(adapted), params, x))
    assert f"would take {memory(whole)}" in table
    assert f"block_size=32 to make it {memory(blocked)[:3]}" in table
