"""A posterior's results equal dense algebra, for every curvature and every form of prior."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxcurv
from jaxcurv import losses
from tests._analysis import models
from tests._analysis.models import DATA, PARAMS, TOKENS, dense, flat
from tests.dense_answers import arrays, assert_close, normal

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]
CURVATURES, KEY = ["kfac", "ekfac", "diagonal", "full", "low_rank"], jax.random.key(0)
PRIOR = {"bias": 4.0, "gain": np.array([0.5, np.inf]), "mix": 2.0, "table": 1.5, "w": 0.2}
BY_ENTRY = jax.tree.map(lambda x: np.where(x > 0.6, np.inf, x**2 + 0.1), PARAMS)


@functools.cache
def fitted(curvature):
    return jaxcurv.laplace(models.training_loss, PARAMS, *DATA, curvature=curvature, rank=4)


def spread(tree):
    return flat(jax.tree.map(lambda x, y: x + 0 * y, tree, PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize("curvature", CURVATURES)
def test_results_equal_dense_algebra_with_fixed_entries_and_a_priors_mean(curvature):
    post, theta, j = fitted(curvature), flat(PARAMS), dense()[0][:, -1]
    other, h = jax.tree.map(np.cos, PARAMS), np.asarray(post.curvature.to_dense())
    by_blocks = [PRIOR | {"bias": np.inf}, PRIOR | {"w": np.inf}, PRIOR]
    for prior in by_blocks if "kfac" in curvature else [BY_ENTRY]:
        free, precision = np.isfinite(spread(prior)), spread(prior)
        a, covariance = h[free][:, free] + np.diag(precision[free]), np.zeros_like(h)
        covariance[np.ix_(free, free)] = np.linalg.inv(a)
        assert_close(post.covariance(prior), covariance)
        assert_close(post.std(prior), np.sqrt(np.diag(covariance)))
        joint = np.einsum("nkp,pq,mlq->nkml", j, covariance, j)
        assert_close(post.predict(models.last_logits, TOKENS, prior, joint=True)[1], joint)
        assert_close(
            post.predict(models.last_logits, TOKENS, prior)[1], np.einsum("nknl->nkl", joint)
        )
        np.testing.assert_array_equal(flat(post.sample(KEY, prior))[~free], theta[~free])
        normal_density = stats.multivariate_normal(theta[free], np.linalg.inv(a))
        assert_close(post.log_density(other, prior), normal_density.logpdf(flat(other)[free]))
        d = (theta - flat(other))[free]
        logdets = np.log(precision[free]).sum() - np.linalg.slogdet(a)[1]
        evidence = -dense()[1] - d**2 @ precision[free] / 2 + logdets / 2
        assert_close(post.log_evidence(prior, prior_mean=other), evidence)
    assert_close(flat(jax.jit(jax.grad(post.log_density))(other, prior))[free], a @ d)
    assert_close(
        post.curvature.solve(other, 0.3), np.linalg.solve(h + 0.3 * np.eye(len(h)), flat(other))
    )


def test_tuning_around_a_mean_finds_where_the_evidence_is_flat():
    post, mean = fitted("kfac"), jax.tree.map(lambda x: x + 0.1, PARAMS)
    best = post.tune(prior_mean=mean)
    assert best > 10 * post.tune()
    assert abs(best * jax.grad(lambda x: post.log_evidence(x, prior_mean=mean))(best)) < 1e-6


def test_a_prior_that_cuts_a_kronecker_block_is_refused():
    with pytest.raises(ValueError, match=r'within a Kronecker block.*"diagonal" or "full"'):
        fitted("kfac").std(BY_ENTRY)


LINE, X, Y = arrays(b=(2,), w=(3, 2)), normal(12, 3) * [1, 5, 1] + 1, normal(12, 2)
A = np.c_[np.ones(12), X]


def line(p, x):
    return x @ p["w"] + p["b"][None]


def line_loss(p, x, y):
    return losses.l2_loss(line(p, x), y).mean()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_previous_posterior_adds_its_data(curvature):
    def loss_fn(p, x):
        return losses.softmax_cross_entropy(line(p, x), np.eye(2)[0][None]).mean()

    fit = functools.partial(jaxcurv.laplace, loss_fn, LINE, curvature=curvature)
    first, second, whole = fit(X[:3] / 9), fit(X[3:]), fit(np.r_[X[:3] / 9, X[3:]])
    both = fit(X[3:], previous=first)
    assert_close((both.loss, both.count), (whole.loss, 12))
    if curvature == "ekfac":
        assert_close(both.curvature.trace(), first.curvature.trace() + second.curvature.trace())
    else:
        assert_close(both.curvature.to_dense(), whole.curvature.to_dense())


def test_a_previous_posterior_of_other_blocks_is_refused():
    previous = jaxcurv.laplace(line_loss, LINE, X, Y, curvature="full")
    with pytest.raises(ValueError, match="same curvature"):
        jaxcurv.laplace(line_loss, LINE, X, Y, curvature="kfac", previous=previous)


@pytest.mark.parametrize("curvature", ["kfac", "full"])
def test_a_flat_prior_gives_the_errors_of_least_squares(curvature):
    post = jaxcurv.laplace(line_loss, LINE, X, Y, curvature=curvature)
    errors = 0.3 * np.sqrt(np.diag(np.linalg.inv(A.T @ A)))
    assert_close(post.std(0.0, 0.3), np.repeat(errors, 2))
    assert post.log_evidence(0.0) == -np.inf


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", ["kfac", "full"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e4, 0), (1e-6, 0), (6, 2010), (1, 1e5)])
def test_unscaled_features_in_float32_are_right_or_warned_of(curvature, scale, shift):
    x = np.float32(np.c_[np.ones(50), normal(50) * scale + shift, normal(50, seed=1)])
    expected = np.linalg.norm(np.linalg.pinv(np.float64(x), 0), axis=1)
    with jax.enable_x64(False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        post = jaxcurv.laplace(
            lambda w, x: losses.l2_loss(x @ w).sum(), jnp.ones(3), x, curvature=curvature
        )
        found = np.asarray(post.std(1e-20))
    if not caught:
        np.testing.assert_allclose(found, expected, rtol=0.03)
    assert not caught or shift == 1e5 or (curvature == "kfac" and scale != 1)


@pytest.mark.slow
def test_an_accelerators_rounding_changes_nothing(round_products):
    def covariance():
        post = jaxcurv.laplace(line_loss, params, np.float32(X), np.float32(Y), curvature="full")
        return post.predict(lambda p, x: jnp.tanh(line(p, x)), np.float32(X), 1e-3).covariance

    params = jax.tree.map(np.float32, LINE)
    with jax.enable_x64(False):
        expected = covariance()
        round_products(7)
        assert_close(covariance(), expected, 1e-5)


def test_label_smoothing_in_two_terms_is_one_observation():
    def two(p, x, y):
        z = line(p, x)
        hard = losses.softmax_cross_entropy_with_integer_labels(z, y).mean()
        return 0.9 * hard + 0.1 * losses.softmax_cross_entropy(z, jnp.full_like(z, 0.5)).mean()

    def one(p, x, y):
        return losses.softmax_cross_entropy(
            line(p, x), optax.smooth_labels(jnp.eye(2)[y], 0.1)
        ).mean()

    found, expected = (jaxcurv.laplace(f, LINE, X, np.arange(12) % 2) for f in (two, one))
    assert_close(*((x.loss, x.count, x.curvature.to_dense()) for x in (found, expected)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "link"),
    [
        (
            lambda z, y: losses.sigmoid_binary_cross_entropy(z, y) + losses.l2_loss(z, y),
            jax.nn.sigmoid,
        ),
        (losses.convex(optax.sigmoid_binary_cross_entropy), jax.nn.sigmoid),
        (losses.convex(optax.softmax_cross_entropy), jax.nn.softmax),
        (losses.convex(lambda z, y: jnp.exp(z) - y * z), None),
        (
            lambda z, y: (
                losses.sigmoid_binary_cross_entropy(z, y).sum(1)
                + losses.softmax_cross_entropy(z, y)
            ),
            None,
        ),
    ],
)
def test_the_link_is_the_losss_own_or_must_be_named(loss, link):
    post = jaxcurv.laplace(lambda p, x, y: loss(line(p, x), y).mean(), LINE, X, abs(Y))
    if link is None:
        with pytest.raises(ValueError, match='Pass link="softmax"'):
            post.probabilities(line, X, 1e12)
    found = post.probabilities(line, X, 1e12, link=None if link else "sigmoid")
    assert_close(found, (link or jax.nn.sigmoid)(line(LINE, X)), 1e-8)


def test_many_outputs_of_a_model_with_two_inputs_need_no_covariance():
    def pixels(w, x, gain):
        return jnp.tanh(gain[:, None, None] * x) @ w

    x, gain, w = normal(2, 70, 3), np.array([1.0, 2.0]), normal(3, 2)
    post = jaxcurv.laplace(
        lambda *x: losses.sigmoid_binary_cross_entropy(pixels(*x), 1).mean(),
        w,
        x,
        gain,
        curvature="full",
    )
    mean, covariance = post.predict(pixels, (x, gain), 1.0)
    expected = jax.nn.sigmoid(mean / np.sqrt(1 + np.pi / 8 * np.einsum("ntktk->ntk", covariance)))
    assert_close(post.probabilities(pixels, (x, gain), 1.0), expected)
    assert_close(
        post.probabilities(pixels, (x, gain), 1.0, key=KEY, num_samples=4000), expected, 0.02
    )


@pytest.mark.parametrize(("inputs", "classes"), [((2000, 32), 1000), ((1, 128 * 128, 32), 20)])
def test_memory_follows_the_size_of_the_probabilities(inputs, classes):
    def loss_fn(w, x):
        return losses.softmax_cross_entropy_with_integer_labels(x @ w, jnp.zeros(4, int)).mean()

    post = jax.eval_shape(
        lambda: jaxcurv.laplace(loss_fn, jnp.ones((32, classes)), jnp.ones((4, 32)))
    )
    f = jax.jit(lambda post, x: post.probabilities(lambda w, x: x @ w, x, 1.0))
    compiled = f.lower(post, jax.ShapeDtypeStruct(inputs, float)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.slow
def test_the_guides_weight_decay_and_damping_give_the_posteriors_mode_and_influence():
    prior, noise, n = 3.0, 0.5, Y.size
    decay = prior * noise**2 / n

    def objective(p, x, y):
        return line_loss(p, x, y) + decay / 2 * sum(jnp.sum(x**2) for x in p.values())

    mode = jaxcurv.minimize(objective, LINE, X, Y).params
    assert_close(mode, np.linalg.solve(A.T @ A / noise**2 + prior * np.eye(4), A.T @ Y / noise**2))

    def each(p, x, y):
        return losses.l2_loss(line(p, x), y).mean(1)

    def refit(weight):
        def loss_fn(p, x, y):
            return objective(p, x, y) - weight * each(p, x, y)[0] / len(x)

        return each(jaxcurv.minimize(loss_fn, mode, X, Y).params, X, Y)

    changes = jnp.subtract(*jax.jit(jax.vmap(refit))(np.array([1e-4, -1e-4]))) / 2e-4
    post = jaxcurv.laplace(line_loss, mode, X, Y)
    score = functools.partial(jaxcurv.influence, each, mode, (X, Y), (X[:1], Y[:1]))
    assert_close(
        score(curvature=jaxcurv.ekfac(line_loss, mode, X, Y), damping=decay) / 12, changes, 1e-5
    )
    assert_close(score(curvature=post.curvature, damping=n * decay) * n / 12, changes, 1e-5)


def linear_loss(w, x, y):
    return losses.l2_loss(x @ w, y).sum()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("terms", [1, 2])
def test_a_chain_of_posteriors_at_other_parameters_has_the_evidence_of_all_the_data(terms):
    def loss_fn(w, x, y):
        return sum(linear_loss(w, x[i::terms], y[i::terms]) for i in range(terms))

    x, y, ws, post = normal(18, 4), normal(18, seed=1), normal(3, 4, seed=2), None
    for w, rows in zip(ws, np.split(np.arange(18), 3), strict=True):
        post = jaxcurv.laplace(loss_fn, w, x[rows], y[rows], previous=post)
    noises = np.array([0.5, 2.0])[:terms]
    rows, sigma = x / np.resize(noises, (18, 1)), np.resize(noises, 18)
    joint = stats.norm.logpdf(y, x @ w, sigma).sum() - w @ w / 2
    expected = joint - np.linalg.slogdet(np.eye(4) + rows.T @ rows)[1] / 2
    assert_close(post.log_evidence(1.0, noise=noises), expected)


def test_an_uncertain_shift_of_all_logits_changes_no_probability():
    def logits(p, x):
        return x @ p["w"] + p["shift"]

    def loss_fn(p, x, y):
        return losses.softmax_cross_entropy_with_integer_labels(logits(p, x), y).sum()

    x = normal(300, 2)
    params = {"w": normal(2, 3), "shift": 0.0}
    post = jaxcurv.laplace(loss_fn, params, x, np.arange(300) % 3)
    drawn = post.probabilities(logits, x[:9], 1e-3, key=jax.random.key(0), num_samples=4000)
    np.testing.assert_allclose(post.probabilities(logits, x[:9], 1e-3), drawn, atol=0.01)


@pytest.mark.slow
@jax.enable_x64(False)
def test_tuning_follows_the_targets_unit_and_a_traced_failure_is_nan():
    x = normal(50, 3)
    y = x.sum(1) + 0.3 * normal(50, seed=1)
    tuned = jax.jit(lambda w, y: jaxcurv.laplace(linear_loss, w, x, y).tune_with_noise())
    w = np.linalg.lstsq(x, y)[0]
    (prior, noise), small = tuned(w, y), tuned(1e-12 * w, 1e-12 * y)
    np.testing.assert_allclose(small, (1e24 * prior, 1e-12 * noise), 1e-2)
    assert np.isnan(tuned(0 * w, 0 * y)).all()


@jax.enable_x64(False)
def test_a_curvature_whose_inverse_is_out_of_range_is_refused():
    with pytest.raises(ValueError, match="float64"):
        jaxcurv.laplace(linear_loss, np.ones(1), np.full((100, 1), 1e18), np.full(100, 1e18))


@jax.enable_x64(False)
def test_errors_in_any_units_survive_an_svd_that_loses_small_singular_values(monkeypatch):
    def coarse(x):
        values, vectors = jnp.linalg.eigh(x @ x.T)
        return vectors[:, ::-1].round(6), jnp.sqrt(abs(values[::-1]))

    monkeypatch.setattr(jnp.linalg, "svd", coarse)
    x, units = normal(20, 7) + 1, 10.0 ** np.array([0, 12, 0, -6, 5, 1, -6])
    errors = jaxcurv.laplace(linear_loss, np.zeros(7), x * units, np.zeros(20)).std(0.0)
    assert_close(errors * units, np.sqrt(np.diag(np.linalg.inv(x.T @ x))), 1e-3)
