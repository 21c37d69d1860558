import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcurv
from tests import problems
from tests.dense_answers import arrays, assert_close, gauss_newton, l2, normal
from tests.problems import PARAMS, X, Y, group, loss_fn

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_matches_curvlinops(reference, name):
    data = reference(name)
    args = problems.REFERENCE_LOSSES[name], group(data, "params"), data["x"], data["y"]
    product = jax.jit(lambda matrix, v: matrix @ v)(jaxcurv.ekfac(*args), group(data, "v"))
    assert_close(product, group(data, "ekfac_exact"))


def assert_is_projection(matrix, fisher):
    """Each eigenvalue must be the Fisher's curvature along its eigenvector."""
    values, vectors = np.linalg.eigh(matrix.to_dense())
    assert_close(values, np.einsum("ik,ij,jk->k", vectors, fisher, vectors), 1e-8)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("options", [{}, {"sharing": "reduce", "max_factor_size": 3}])
def test_recurrent_tied_model_gets_the_fishers_diagonal_in_the_eigenbasis(options):
    params, tokens = problems.TIED, problems.TOKENS
    fisher = problems.softmax_fisher(functools.partial(problems.tied_logits, tokens=tokens), params)
    matrix = jaxcurv.ekfac(problems.tied_loss, params, tokens, problems.NEXT, **options)
    assert_is_projection(matrix, fisher)


@pytest.mark.slow
def test_so_do_stacked_layers_embeddings_and_scales():
    def model(p, ids):
        x = jnp.asarray(p["table"])[ids] * p["scale"]
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0]

    params, ids = arrays(scale=(2,), stack=(2, 2, 2), table=(3, 2)), np.array([0, 1, 2, 1, 0])
    assert_is_projection(jaxcurv.ekfac(l2(model), params, ids), gauss_newton(model, params, ids))


@pytest.mark.slow
def test_random_mode_projects_the_fisher_of_the_same_draws():
    options = {"mode": "gradients", "key": jax.random.key(0), "num_samples": 2}
    fisher = jaxcurv.fisher(loss_fn, PARAMS, X, Y, **options).to_dense()
    assert_is_projection(jaxcurv.ekfac(loss_fn, PARAMS, X, Y, **options), fisher)


@pytest.mark.cpu
def test_replicas_and_ragged_batches_match_one_large_batch():
    def product(*args, **options):
        one_layer = l2(lambda w, x: jnp.tanh(x @ w))
        mean = lambda w, x: one_layer(w, x) / len(x)  # noqa: E731
        return jaxcurv.ekfac(mean, PARAMS["w"], *args, mode="empirical", **options) @ PARAMS["w"]

    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    mapped = jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P())
    expected = jax.jit(product)(X)
    assert_close(jax.jit(mapped(functools.partial(product, axis_name="i")))(X), expected)
    assert_close(product(jaxcurv.Dataset([X[:11], X[11:]])), expected)


def test_one_decomposition_serves_every_damping():
    matrix = jaxcurv.ekfac(l2(lambda w, x: jnp.tanh(x @ w)), normal(2, 3), X)
    v, dense = normal(2, 3, seed=1), np.asarray(matrix.to_dense())

    @jax.jit
    def use(matrix, damping):
        draws = jax.vmap(matrix.sample, (0, None))(
            jax.random.split(jax.random.key(0), 4000), damping
        )
        return matrix.solve(v, damping), matrix.logdet(damping), draws.reshape(-1, 6)

    assert "eigh" not in str(jax.make_jaxpr(use)(matrix, 1.0))
    for damping in 0.01, 10.0:
        (x, logdet, draws), damped = use(matrix, damping), dense + damping * np.eye(6)
        assert_close(x, np.linalg.solve(damped, v.ravel()))
        assert_close(logdet, np.linalg.slogdet(damped)[1])
        assert_close(np.cov(np.asarray(draws).T), np.linalg.inv(damped), 0.08)
