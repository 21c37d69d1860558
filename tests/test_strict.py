"""A program that passes JAX's strict settings still does so with jaxcurv in it."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxcurv
from jaxcurv import batch_norm, gru, losses, spectrum

SHAPES = {"table": (5, 3), "filter": (2, 3, 4), "gain": (4,), "u": (4, 4), "w": (4, 3), "b": (3,)}
PARAMS = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
PARAMS |= {"experts": np.ones((2, 4, 4), np.float32), "normed": np.ones((4, 4), np.float32)}
BATCH = np.zeros((2, 6), np.int32), np.zeros(2, np.int32)


def model(p, ids):
    """One layer of each kind, with every broadcast and cast spelled out."""
    x = lax.conv_general_dilated(
        p["table"][ids], p["filter"], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )
    x = jnp.swapaxes(x * p["gain"][None, None], 0, 1)
    h, _ = lax.scan(lambda h, x: (jnp.tanh(h @ p["u"] + x), None), x[0], x)
    h = jnp.einsum("bi,bio->bo", h, p["experts"][ids[:, 0] % 2]) @ jnp.tanh(p["normed"])
    return h @ p["w"] + p["b"][None]


def each_loss(p, ids, y):
    return losses.softmax_cross_entropy_with_integer_labels(model(p, ids), y)


def loss_fn(p, ids, y):
    return each_loss(p, ids, y).mean()


def marked_losses(p, key):
    def total(w, x):
        z = x @ w
        terms = [
            losses.softmax_cross_entropy(z, x, where=x > 0),
            losses.sigmoid_binary_cross_entropy(z, x),
            losses.squared_error(z, x) + losses.l2_loss(z),
            losses.gaussian_negative_log_likelihood(z, x, z),
            losses.score_function(z, x, 0.0, centered=True),
            losses.convex(optax.huber_loss, sampler=lambda key, z: z)(z, x),
        ]
        return sum(x.mean() for x in terms)

    modes = "gradients", "empirical", "curvature_prop_GGN", "exact_GGN"
    return [jaxcurv.fisher_estimator(total, m)(p["u"], p["u"], key=key) for m in modes]


def factors(p, key):
    options = {"compute_params_stats": True, "max_factor_size": 4}
    f = jaxcurv.fisher_estimator(loss_fn, **options)(p, *BATCH, key=key).factors
    reduced = jaxcurv.fisher_estimator(loss_fn, "exact", sharing="reduce", block_size=2)(p, *BATCH)
    algebra = f @ p, f.solve(p, 0.1, factored=True), f.logdet(0.1), f.sample(key, 0.1), f.trace()
    return algebra, reduced.factors.solve(p, 0.1), jaxcurv.ekfac(loss_fn, p, *BATCH).solve(p, 0.1)


def optimizers(p, key):
    given = {"learning_rate": 0.1, "damping": 0.1, "momentum": 0.9}
    each = [
        jaxcurv.kfac(loss_fn, BATCH, schedule=1.0, experts=True),
        jaxcurv.kfac(loss_fn, BATCH, **given, weight_decay=0.1, inverse_period=2),
        jaxcurv.natural_gradient(loss_fn, BATCH),
    ]
    return [tx.update(p, tx.init(p), p, loss_args=BATCH) for tx in each]


def operators(p, key):
    ops = [op(loss_fn, p, *BATCH) for op in (jaxcurv.hessian, jaxcurv.fisher)]
    op = jaxcurv.ggn(lambda w: losses.l2_loss(p["u"] @ w).sum(), p["w"])
    found = spectrum.eigenpairs(op, key), spectrum.solve(op, p["w"], 0.1), spectrum.density(op, key)
    return [x @ p for x in ops], found, spectrum.trace(op, key), spectrum.diagonal(op, key)


def analysis(p, key):
    rows = jaxcurv.jacobian(model, p, BATCH[0])
    post = jaxcurv.laplace(loss_fn, p, *BATCH, curvature="kfac")
    f = jaxcurv.fisher_estimator(loss_fn)(p, *BATCH, key=key).factors
    return (
        (rows.kernel(), rows.squared_norms(), rows.rows(), rows.T @ (rows @ p)),
        (post.tune(), post.sample(key, 1.0), post.probabilities(model, BATCH[0], 1.0)),
        jaxcurv.influence(each_loss, p, BATCH, BATCH, curvature=f, damping=0.1),
    )


def layers(p, key):
    weights, xs = gru.init(key, 4, 3, 2, bidirectional=True), p["experts"]
    ys, h = gru.apply(weights, xs, lengths=np.int32([1, 2]))
    grads = jaxcurv.accumulate_gradients(weights, gru.backward(weights, xs, None, ys, h)[0])
    scales, stats = batch_norm.init(4)

    def forward(stats, x):
        return batch_norm.apply(scales, stats, x, mask=x[..., 0] > 0)[1]

    return grads, jaxcurv.update_bn_stats(forward, stats, [xs, xs], 2, "population")


@contextlib.contextmanager
def strict():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.legacy_prng_key("error"),
    ):
        yield


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("f", [marked_losses, factors, optimizers, operators, analysis, layers])
def test_no_rank_or_dtype_is_promoted_and_no_raw_key_is_made(f):
    with strict():
        jax.eval_shape(f, PARAMS, jax.random.key(0))
