import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcurv
from jaxcurv._analysis import links
from jaxcurv._core import progress
from tests._analysis import models
from tests._analysis.models import DATA, PARAMS, SIZES, TOKENS, dataset, dense, flat
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
PRIOR = {"bias": 4.0, "gain": 0.5, "mix": 2.0, "table": 1.5, "w": 0.2}
KEY = jax.random.key(0)


@functools.cache
def fitted(curvature):
    return jaxcurv.laplace(models.training_loss, PARAMS, *DATA, curvature=curvature, rank=4)


@functools.cache
def expected_curvature(curvature):
    ggn = dense()[2]
    if curvature == "kfac":
        estimate = jaxcurv.fisher_estimator(models.summed_loss, "exact_GGN")
        return np.asarray(jax.jit(lambda p: estimate(p, *DATA).factors.to_dense())(PARAMS))
    values, vectors = np.linalg.eigh(ggn)
    leading = vectors[:, -4:] * values[-4:] @ vectors[:, -4:].T
    return {"full": ggn, "diagonal": np.diag(np.diag(ggn)), "low_rank": leading}[curvature]


def diagonal(prior):
    return np.repeat(flat(prior) * np.ones(len(SIZES)), SIZES)


def evidence(loss, theta, h, prior):
    logdets = np.log(prior).sum() - np.linalg.slogdet(h + np.diag(prior))[1]
    return -loss - theta**2 @ prior / 2 + logdets / 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", ["kfac", "diagonal", "full", "low_rank"])
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.floats(-3, 3), min_size=5, max_size=5))
def test_evidence_equals_dense_algebra_for_any_prior(curvature, logs):
    each = dict(zip(PARAMS, 10.0 ** np.array(logs), strict=True))
    for prior in each, each["w"]:
        answer = evidence(dense()[1], flat(PARAMS), expected_curvature(curvature), diagonal(prior))
        assert_close(fitted(curvature).log_evidence(prior), answer)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", ["kfac", "low_rank"])
def test_predictions_and_samples_have_the_dense_covariance(curvature):
    post, j = fitted(curvature), dense()[0][:, -1]
    precision = expected_curvature(curvature) + np.diag(diagonal(PRIOR))
    mean, covariance = post.predict(models.last_logits, TOKENS, PRIOR)
    assert_close(mean, jax.jit(models.last_logits)(PARAMS, TOKENS))
    assert_close(covariance, j @ np.linalg.inv(precision) @ j.swapaxes(1, 2))

    draw = jax.jit(jax.vmap(lambda post, key: post.sample(key, PRIOR), (None, 0)))
    draws = draw(post, jax.random.split(KEY, count := 20_000))
    offsets = np.hstack([np.reshape(x, (count, -1)) for x in draws.values()]) - flat(PARAMS)
    white = offsets @ np.linalg.cholesky(precision)
    assert np.abs(white.mean(0)).max() < 4 / count**0.5
    assert np.abs(white.T @ white / count - np.eye(len(precision))).max() < 5 / count**0.5


def test_tuning_finds_where_the_evidences_gradient_vanishes():
    post = fitted("kfac")
    best = post.tune(per_parameter=True)
    slope = jax.jit(jax.grad(post.log_evidence))
    assert np.abs(flat(slope(best)) * flat(best)).max() < 1e-6
    precision = expected_curvature("kfac") + np.diag(diagonal(PRIOR))
    each = (1 / diagonal(PRIOR) - np.diag(np.linalg.inv(precision)) - flat(PARAMS) ** 2) / 2
    assert_close(slope(PRIOR), np.add.reduceat(each, np.cumsum([0, *SIZES[:-1]])))


def test_unweighted_marks_count_once_inside_scans_and_branches():
    def loss_fn(w, x, weights):
        def step(total, row):
            own = jax.lax.cond(
                row[1] > 0, lambda: row[1] * jaxcurv.losses.l2_loss(row[0] @ w), lambda: 0.0
            )
            return total + own, None

        first = jax.lax.scan(step, 0.0, (x, weights))[0]
        return jnp.sqrt(first) + jaxcurv.losses.squared_error(x @ w) @ weights + w @ w, "aux"

    w, x, weights = normal(2), normal(4, 2), np.array([0.3, 0.0, 2.0, -1.0])
    post = jaxcurv.laplace(loss_fn, w, x, weights, has_aux=True, weighted=False)
    assert_close(post.loss, 1.5 * np.sum((x[[0, 2]] @ w) ** 2))
    assert (post.count, post.losses) == (4, ("l2_loss", "squared_error"))


X, NEW = normal(11, 3) * [1, 10, 0.1], normal(4, 3)
Y = X @ [1.0, 0.1, -2.0] + 0.5 + 0.3 * normal(11)


def line(p, x):
    return x @ p["w"] + p["b"]


def line_loss(p, x, y):
    return jaxcurv.losses.squared_error(line(p, x), y).mean()


def regression(prior, noise):
    """The mode, the covariance and the evidence of Bayesian linear regression."""
    a, prior = np.c_[np.ones(len(X)), X], np.repeat([prior["b"], prior["w"]], [1, 3])
    covariance = np.linalg.inv(a.T @ a / noise**2 + np.diag(prior))
    mode, marginal = covariance @ a.T @ Y / noise**2, a / prior @ a.T + noise**2 * np.eye(len(Y))
    logdet = np.linalg.slogdet(2 * np.pi * marginal)[1]
    return (
        {"b": mode[0], "w": mode[1:]},
        covariance,
        -(Y @ np.linalg.solve(marginal, Y) + logdet) / 2,
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("curvature", ["kfac", "ekfac", "full"])
def test_linear_regression_on_ragged_batches_has_its_closed_form(curvature):
    prior, noise = {"b": 0.1, "w": 3.0}, 0.4
    mode, covariance, answer = regression(prior, noise)
    post = jaxcurv.laplace(line_loss, mode, dataset((X, Y), 4), curvature=curvature)
    assert_close(post.log_evidence(prior, noise=noise), answer)
    a = np.c_[np.ones(len(NEW)), NEW]
    variance = post.predict(line, jaxcurv.Dataset([NEW, (NEW.tolist(),)]), prior, noise=noise)[1]
    assert_close(variance, np.tile(np.sum(a @ covariance * a, 1), 2))


def test_refitting_and_tuning_in_turn_maximises_the_true_evidence():
    data, prior, noise = dataset((X, Y), 4), 1.0, 1.0
    for _ in range(20):
        mode = regression({"b": prior, "w": prior}, noise)[0]
        prior, noise = map(
            float, (post := jaxcurv.laplace(line_loss, mode, data)).tune_with_noise()
        )
    assert post.tune(noise=noise) == pytest.approx(prior, rel=1e-6)
    best = regression({"b": prior, "w": prior}, noise)[2]
    for c, d in (1.01, 1), (0.99, 1), (1, 1.01), (1, 0.99):
        assert regression({"b": c * prior, "w": c * prior}, d * noise)[2] < best


def test_what_wrt_leaves_out_is_a_constant_even_in_a_model_that_holds_functions():
    model = eqx.filter_jit(lambda: eqx.nn.MLP(3, "scalar", 2, 1, jnp.tanh, key=KEY))()
    last = eqx.tree_at(lambda m: m.layers[1].weight, jax.tree.map(lambda _: False, model), True)

    def loss_fn(model, x, y):
        return jaxcurv.losses.l2_loss(jax.vmap(model)(x), y).mean()

    post = jaxcurv.laplace(loss_fn, model, X.tolist(), Y.tolist(), wrt=last)
    w0, b0, w1, b1 = (np.asarray(x) for x in jax.tree.leaves(model.layers))
    a = np.tanh(X @ w0.T + b0)
    answer = evidence(np.sum((a @ w1[0] + b1 - Y) ** 2) / 2, w1[0], a.T @ a, np.full(2, 0.5))
    assert_close(jax.jit(lambda post: post.log_evidence(0.5))(post), answer)
    drawn = post.sample(KEY, jax.tree.map(lambda _: 0.5, model))
    same = map(np.array_equal, jax.tree.leaves(drawn.layers), (w0, b0, w1, b1))
    assert list(same) == [True, True, False, True]
    assert drawn.activation is jnp.tanh


def test_sampled_probabilities_equal_quadrature():
    mean, covariance = np.array([[1.0, -0.5]]), np.array([[[4.0, -2.0], [-2.0, 1.0]]])
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    # Two classes depend on the logits' difference, whose variance is 4 + 4 + 1.
    answer = weights @ (1 / (1 + np.exp(-1.5 - 3 * nodes))) / weights.sum()
    assert_close(
        links.sampled(KEY, mean, covariance, "softmax", 20_000), [answer, 1 - answer], 0.015
    )


def test_binary_logits_give_a_probability_each():
    def loss_fn(w, x, y):
        return jaxcurv.losses.sigmoid_binary_cross_entropy(x @ w, y).mean()

    post = jaxcurv.laplace(loss_fn, w := normal(3, 2), X, np.ones((11, 2)))
    variance = np.einsum("nkk->nk", post.predict(dot := lambda w, x: x @ w, NEW, 1.0).covariance)
    answer = 1 / (1 + np.exp(-NEW @ w / np.sqrt(1 + np.pi * variance / 8)))
    assert_close(post.probabilities(dot, NEW, 1.0), answer)
    assert_close(post.probabilities(dot, NEW, 1.0, key=KEY, num_samples=20_000), answer, 0.03)


LINE = {"b": np.float64(0), "w": np.ones(3)}


def test_slow_passes_draw_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jaxcurv.laplace(line_loss, LINE, data := dataset((X, Y), 4))
    capsys.readouterr()
    monkeypatch.setattr(progress, "PATIENCE", 0)
    jaxcurv.laplace(line_loss, LINE, data, progress=False)
    assert not capsys.readouterr().err
    jaxcurv.laplace(line_loss, LINE, data)
    assert "batches" in capsys.readouterr().err


def test_a_prior_that_rounding_outweighs_is_warned_of():
    post = jaxcurv.laplace(line_loss, LINE, dataset((X + 1e9, Y), 4), curvature="kfac")
    with pytest.warns(RuntimeWarning, match="Standardise the inputs"):
        post.log_evidence(1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curvature": "kron"}, 'Use one of "kfac"'),
        ({"curvature": "full", "max_size": 3}, 'Use curvature="kfac" or "low_rank"'),
        ({"curvature": "low_rank", "rank": 0}, "rank=0"),
        ({"wrt": False}, "leaves out every parameter"),
        ({"mode": "gradients"}, "key is missing"),
        ({"axis_name": "devices"}, "Leave axis_name out"),
        ({}, "not finite"),
    ],
)
def test_bad_fits_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcurv.laplace(line_loss, LINE, dataset((X, Y * np.nan), 4), **options)


def test_a_call_in_another_librarys_manner_is_told_the_remedy():
    with pytest.raises(TypeError, match=r"jaxcurv.Dataset\(batches\)"):
        jaxcurv.laplace(line_loss, LINE, [(X, Y), (X, Y)])
    with pytest.raises(TypeError, match="takes no prior_precision"):
        jaxcurv.laplace(line_loss, LINE, X, Y, prior_precision=1.0)


@pytest.mark.parametrize(
    ("prior", "noise", "message"),
    [
        (0.0, None, "prior_precision=0.0 is out of range"),
        (np.ones(20), None, r"has shape \(20,\)"),
        (PRIOR | {"w": -1}, None, "prior_precision of w"),
        ({"v": 1.0}, None, "(?s)w is missing.*v is not expected"),
        (1.0, 0.1, "noise belongs to a model fitted with l2_loss"),
    ],
)
def test_bad_priors_are_refused(prior, noise, message):
    with pytest.raises(ValueError, match=message):
        fitted("kfac").log_evidence(prior, noise=noise)


def test_a_posterior_outlives_the_donation_of_its_parameters():
    w = jnp.ones(4)
    post = jaxcurv.laplace(lambda w: jnp.sum((w - 1) ** 2) / 2, w, curvature="full")
    jax.jit(lambda w: w + 1, donate_argnums=0)(w)
    assert w.is_deleted()
    assert post.log_density(jnp.ones(4), 1.0) == pytest.approx(-2 * np.log(np.pi), abs=1e-5)
