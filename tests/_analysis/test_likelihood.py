"""What `laplace` takes a loss to mean: its weights, penalties, noises and default curvature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxcurv
from jaxcurv import losses
from tests._analysis.models import dataset
from tests.dense_answers import assert_close, normal

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error")]
X, W, SIGMA = normal(12, 3) + 0.3, normal(3), np.repeat([0.1, 2.0], 6)
Y = X @ W + SIGMA * normal(12, seed=1)
PRECISION = X.T / SIGMA**2 @ X


def errors(precision):
    return np.sqrt(np.diag(np.linalg.inv(precision)))


CHI_SQUARES = [
    lambda w, x, y, s: jnp.sum(((x @ w - y) / s) ** 2) / 2,
    lambda w, x, y, s: (losses.l2_loss(x @ w, y) / s**2).sum(),
    lambda w, x, y, s: 0.5 * jnp.sum((x @ w - y) ** 2 / s**2),
    lambda w, x, y, s: -jax.scipy.stats.norm.logpdf(y, x @ w, s).sum(),
    lambda w, x, y, s: -jax.scipy.stats.norm.logpdf(y, x @ w, s).mean(),
]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("loss_fn", CHI_SQUARES)
def test_each_spelling_of_a_chi_square_gives_the_errors_of_weighted_least_squares(loss_fn):
    for data in (X, Y, SIGMA), [dataset((X, Y, SIGMA), 5)]:
        post = jaxcurv.laplace(loss_fn, W, *data)
        assert_close(post.std(0.0), errors(PRECISION))
        assert_close((post.loss, post.count), (np.sum(((X @ W - Y) / SIGMA) ** 2) / 2, 12))


def weighted_mean(w, x, y, s):
    return jnp.mean(optax.l2_loss(x @ w, y) / s**2) + 0.25 * w @ w


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("weighted", [None, False, True])
def test_a_mean_is_scaled_as_a_whole_unless_its_weights_are_kept_or_dropped(weighted, batched):
    data = [dataset((X, Y, SIGMA), 5)] if batched else (X, Y, SIGMA)
    post = jaxcurv.laplace(weighted_mean, W, *data, weighted=weighted)
    scale = 1 if weighted else 12 / np.mean(SIGMA**-2)
    curvature = X.T @ X if weighted is False else scale * PRECISION / 12
    assert_close(post.curvature.to_dense(), curvature)
    assert_close(post.std(0.0), errors(curvature + scale * 0.5 * np.eye(3)))
    assert_close(post.std(2.0), errors(curvature + 2 * np.eye(3)))


def test_a_mean_of_data_that_are_closed_over_is_a_mean():
    post = jaxcurv.laplace(lambda w: jnp.mean((X @ w - Y) ** 2), W)
    assert_close(post.curvature.to_dense(), 2 * X.T @ X)


def test_observations_that_share_their_logits_all_count():
    labels = np.arange(12) % 3
    post = jaxcurv.laplace(lambda z, y: -jax.nn.log_softmax(z)[y].mean(), W, labels)
    p = np.asarray(jax.nn.softmax(W))
    assert_close(post.curvature.to_dense(), 12 * (np.diag(p) - np.outer(p, p)))


@pytest.mark.parametrize("second", [0.1, 0.9])
def test_two_plain_losses_of_the_same_logits_count_as_marked_ones(second):
    def loss_fn(f, w, x):
        return 0.9 * f(z := x @ w, 1.0 * (Y > 0)).mean() + second * f(z, 1.0 * (Y > 1)).mean()

    fs = optax.sigmoid_binary_cross_entropy, losses.sigmoid_binary_cross_entropy
    posts = [jaxcurv.laplace(functools.partial(loss_fn, f), W, X) for f in fs]
    assert_close(*((x.loss, x.count, x.curvature.to_dense()) for x in posts))


def measured(w, x, y, s):
    return 3 * jnp.sum((x @ w - y) ** 2 / s**2) + ((w[0] - 0.3) / 0.1) ** 2 / 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", ["full", "diagonal"])
def test_noise_is_that_of_an_average_observation_and_scales_no_penalty(curvature):
    post = jaxcurv.laplace(measured, W, X, Y, SIGMA, curvature=curvature)
    kept = np.eye(3) if curvature == "diagonal" else 1
    penalty = np.diag([100.0, 0, 0])
    assert_close(post.curvature.to_dense(), kept * (6 * PRECISION + penalty))
    expected = kept * (PRECISION / np.mean(SIGMA**-2) / 0.5**2 + penalty)
    assert_close(post.std(0.0, noise=0.5), errors(expected), 1e-7)
    assert post.count == 12


def test_a_term_that_is_not_recognised_adds_its_hessian_or_is_said_to_be_left_out():
    def loss_fn(w, x, y):
        return optax.l2_loss(x @ w, y).sum() + jnp.cosh(x @ w).sum()

    post = jaxcurv.laplace(loss_fn, W, dataset((X, Y), 5))
    assert_close(post.curvature.to_dense(), X.T * (1 + np.cosh(X @ W)) @ X)
    blocks = jaxcurv.laplace(loss_fn, W, X, Y, curvature="kfac")
    assert "cosh" in repr(blocks) and "cosh" not in repr(post)


@pytest.mark.parametrize("curvature", ["full", "diagonal"])
def test_the_next_posterior_keeps_the_curvature_and_leaves_out_what_stands_for_this_one(curvature):
    first = jaxcurv.laplace(measured, W, X[:6], Y[:6], SIGMA[:6], curvature=curvature)

    def loss_fn(w, x, y, s):
        return 3 * jnp.sum((x @ w - y) ** 2 / s**2) - first.log_density(w, 1.0)

    both = jaxcurv.laplace(loss_fn, W, X[6:], Y[6:], SIGMA[6:], previous=first)
    whole = jaxcurv.laplace(measured, W, X, Y, SIGMA, curvature=curvature)
    assert_close(both.curvature.to_dense(), whole.curvature.to_dense())
    assert_close(both.std(1.0, noise=0.5), whole.std(1.0, noise=0.5), 1e-7)


def test_each_term_may_have_its_own_noise_and_tuning_finds_them():
    energies, forces = normal(40, 3), normal(60, 3)
    a, noises = np.r_[energies, forces], np.repeat([0.02, 0.7], [40, 60])
    y = a @ W + noises * normal(100, seed=2) / 0.7

    def loss_fn(w, energies, forces):
        return jnp.mean((energies @ w - y[:40]) ** 2) + 5 * jnp.mean((forces @ w - y[40:]) ** 2)

    def evidence(logs):
        prior, *noise = np.exp(logs)
        covariance = a @ a.T / prior + np.diag(np.repeat(noise, [40, 60]) ** 2)
        return stats.multivariate_normal(cov=covariance).logpdf(y)

    prior, *noise = np.exp(best := optimize.minimize(lambda x: -evidence(x), [0, -3, 0]).x)
    precision = a.T / np.repeat(noise, [40, 60]) ** 2
    mode = np.linalg.solve(precision @ a + prior * np.eye(3), precision @ y)
    post = jaxcurv.laplace(loss_fn, mode, energies, forces)
    assert_close(post.log_evidence(prior, noise=noise), evidence(best), 1e-7)
    assert_close(post.std(prior, noise), errors(precision @ a + prior * np.eye(3)), 1e-7)
    np.testing.assert_allclose(np.hstack(post.tune_with_noise(per_term=True)), np.exp(best), 1e-3)
    assert np.shape(post.tune_with_noise()[1]) == ()
    with pytest.raises(ValueError, match="noise has 3 numbers, and the loss has 2"):
        post.std(prior, [1.0, 1.0, 1.0])


def test_the_default_is_full_for_a_small_model_and_refuses_errors_of_a_large_one():
    def loss_fn(w, x):
        return jnp.sum((x @ w) ** 2)

    small = jax.eval_shape(lambda: jaxcurv.laplace(loss_fn, jnp.ones((2, 1024)), X[:, :2]))
    assert small.curvature.values.shape == (2048,)
    fit = functools.partial(jaxcurv.laplace, loss_fn, jnp.ones((3, 683)), X)
    for method in (post := fit()).std, post.covariance:
        with pytest.raises(ValueError, match=r'tenfold.*curvature="kfac"'):
            method(1.0)
    expected = errors(2 * X.T @ X + np.eye(3))
    assert_close(fit(curvature="kfac").std(1.0)[:, 0], expected)
    assert_close(post.predict(lambda w, x: x @ w[:, 0], np.eye(3), 1.0)[1], expected**2)


def test_a_prediction_may_be_a_scalar_or_a_pytree():
    post = jaxcurv.laplace(CHI_SQUARES[0], W, X, Y, SIGMA)
    covariance = np.linalg.inv(PRECISION)

    def f(w, x):
        return {"each": x @ w, "total": w.sum()}

    mean, spread = post.predict(f, X, 0.0)
    assert_close(mean, f(W, X))
    assert_close(spread, {"each": np.diag(X @ covariance @ X.T), "total": covariance.sum()})
    assert spread["total"].shape == mean["total"].shape == ()
    assert_close(post.predict(f, X, 0.0, joint=True)[1]["each"]["total"], X @ covariance.sum(1))
    assert_close(post.predict(lambda w: w[0] * 2, (), 0.0)[1], 4 * covariance[0, 0])


def test_a_pull_toward_other_weights_leaves_a_layer_its_kronecker_block():
    def loss_fn(w, x):
        return jnp.sum((x @ w) ** 2) + 4 * jnp.sum((w - normal(3, 2)) ** 2)

    post = jaxcurv.laplace(loss_fn, np.ones((3, 2)), X, curvature="kfac")
    assert_close(post.curvature.to_dense(), np.kron(2 * X.T @ X + 8 * np.eye(3), np.eye(2)))
