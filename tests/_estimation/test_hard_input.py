"""The estimator on padding, odd types and programs that it must refuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint

from jaxcurv import fisher_estimator, losses
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.dense_answers import arrays, assert_close, blocks_of, dense_factors, l2, normal

PARAMS = arrays(table=(5, 3), positions=(6, 3), filters=(2, 3, 3), w=(3, 3), b=(3,), s=(3,))
PARAMS |= arrays(odd=(3, 3))
TOKENS, FEATURES = np.array([[0, 4, 2], [1, 1, 3]]), normal(2, 3, 3)
MASK = np.array([[1, 1, 1], [1, 1, 0]], bool)


def every_block(p, tokens, features, labels, mask):
    """A causal model, so that padding at the end reaches no real position."""

    def step(h, x):
        h = jnp.tanh(h @ p["w"] + p["b"] + x)
        return h, h

    x = p["table"][tokens] + features.astype(p["w"].dtype) + p["positions"][: tokens.shape[1]]
    x = lax.conv_general_dilated(
        x, p["filters"], (1,), [(1, 0)], dimension_numbers=("NWC", "WIO", "NWC")
    )
    h = lax.scan(step, jnp.ones_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)
    logits = (h * p["s"] + x) @ jnp.sin(p["odd"]) @ p["table"].T
    return jnp.where(mask, cross_entropy(logits, labels), 0).sum() / jnp.maximum(mask.sum(), 1)


@functools.cache
def estimator(mode, sharing="expand"):
    estimate = fisher_estimator(every_block, mode, sharing=sharing)
    return lambda *args: estimate(*args, key=jax.random.key(0)).factors


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("mode", "sharing"), [("gradients", "expand"), ("empirical", "expand"), ("exact", "reduce")]
)
def test_masked_rows_may_hold_anything_finite(mode, sharing):
    factors = functools.partial(estimator(mode, sharing), PARAMS)
    expected = factors(TOKENS, FEATURES, TOKENS, MASK)
    for token, feature in [(-100, 1e30), (99, -1e20)]:
        ids = np.where(MASK, TOKENS, token)
        actual = factors(ids, np.where(MASK[..., None], FEATURES, feature), ids, MASK)
        assert_close(actual, expected, 1e-6)
    empty = factors(TOKENS, FEATURES, TOKENS, MASK & False)
    assert not any(np.any(x) for x in jax.tree.leaves(empty))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("mode", "sharing"), [("gradients", "expand"), ("exact", "reduce")])
def test_longer_padding_leaves_factors_unchanged(mode, sharing):
    batch = TOKENS, FEATURES, TOKENS, MASK
    longer = [np.pad(x, [(0, 1), (0, 2), (0, 0)][: x.ndim]) for x in batch]
    factors = functools.partial(estimator(mode, sharing), PARAMS)
    assert_close(factors(*longer), factors(*batch), 1e-5)


def test_batch_of_one_is_one_live_row_of_a_larger_batch():
    factors = functools.partial(estimator("empirical"), PARAMS)
    first = np.arange(6).reshape(2, 3) == 0
    alone = factors(*(x[:1, :1] for x in (TOKENS, FEATURES, TOKENS, MASK)))
    among_others = factors(TOKENS, FEATURES, TOKENS, first)
    assert jax.tree.structure(alone) == jax.tree.structure(among_others)
    assert_close(alone, among_others, 1e-6)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_statistics_are_float32_at_least(dtype):
    batch = TOKENS, FEATURES, TOKENS, MASK
    expected = estimator("empirical")(PARAMS, *batch)
    with jax.enable_x64(dtype == jnp.float64):
        actual = estimator("empirical")({k: x.astype(dtype) for k, x in PARAMS.items()}, *batch)
        wanted = jnp.promote_types(dtype, jnp.float32)
    assert {x.dtype for x in jax.tree.leaves(actual)} == {wanted}
    assert_close(actual, expected, 0.03)


def test_mixed_precision_keeps_the_block_and_counts_rows_exactly():
    def model(p, x):
        p, x = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (p, x))
        return (x @ p["w"] + p["b"]).astype(jnp.float32)

    estimate = fisher_estimator(l2(model), "exact", strict=True)
    block = estimate(arrays(w=(1, 1), b=(1,)), np.ones((1001, 1))).factors.blocks["w"]
    assert_close(block, np.full(6, 1001), 0)


@pytest.mark.parametrize(
    ("mode", "soft"), [("gradients", False), ("empirical", True), ("exact", False)]
)
def test_impossible_class_has_no_curvature(mode, soft):
    labels = np.array([0, 1, 1], np.uint8)

    def loss_fn(w):
        logits = jnp.where(np.array([1, 1, 0]), normal(3, 2) @ w, -jnp.inf)
        if soft:
            return losses.softmax_cross_entropy(logits, np.eye(3)[labels]).mean()
        return cross_entropy(logits, labels).mean()

    factors = fisher_estimator(loss_fn, mode)(normal(2, 3), key=jax.random.key(0)).factors
    g = np.asarray(factors.blocks["params"]["g"][0])
    assert_close(g, g[0, 0] * np.array([[1, -1, 0], [-1, 1, 0], [0, 0, 0]]), 1e-6)


def test_python_scalars_flags_and_integer_leaves():
    def loss_fn(p, x, scale, name, train):
        assert (name, train) == ("model", True)
        return losses.l2_loss(scale * p["s"] * x[p["order"]]).sum()

    params = {"order": np.array([1, 1]), "s": 2.0}
    out = fisher_estimator(loss_fn, "exact")(params, np.array([0.0, 1.0]), 3, "model", True)
    assert_close(out.grads, [0, 0, 36], 1e-6)
    assert_close(out.factors.to_dense(), np.diag([0, 0, 18]), 1e-6)


def test_parameter_with_no_entries_changes_nothing():
    params, x = arrays(w=(2, 1), empty=(2, 0)), normal(3, 2)
    loss_fn = l2(lambda p: jnp.hstack([x @ p["w"], x @ p["empty"]]))
    assert_close(dense_factors(loss_fn, params), x.T @ x, 1e-6)


def test_backward_rule_may_index_a_constant_in_a_loop():
    def model(w, x):
        return odeint(lambda y, t, w: w + 0 * y, x, jnp.array([0.0, 2.0]), w)[-1]

    assert_close(dense_factors(l2(model), np.ones(1), np.ones(1)), [4], 1e-5)


def test_mutable_state_is_updated_once():
    calls = jax.new_ref(jnp.ones(()))

    @jax.jit
    def count():
        calls[...] += 1

    def model(w):
        count()
        return calls[...] * jnp.ones((1, 1)) @ w

    assert_close([dense_factors(l2(model), np.ones(1)), calls[...]], [4, 2])


def halved(x):
    return lax.while_loop(lambda x: jnp.abs(x).max() > 0.1, lambda x: x / 2, x)


def test_while_loop_that_no_gradient_crosses_is_fine():
    x = np.array([[0.4, 0.2]])
    actual = dense_factors(l2(lambda w, x: halved(x) @ w), np.ones(2), x)
    assert_close(actual, x.T @ x / 16, 1e-6)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
W, X = np.ones((2, 2)), np.ones((3, 2))


@pytest.mark.parametrize(
    ("model", "params", "error", "message"),
    [
        (lambda w: clip_gradient(X @ w), W, ValueError, "not linear in its cotangent"),
        (lambda w: abs(X @ w), 1j * W, TypeError, "complex"),
        (lambda w: X[:0] @ w, W, ValueError, "no entries"),
        (lambda w: X, {}, ValueError, "no floating-point array"),
        (lambda w: jnp.tile(X @ w, (1, 10**6)), W, ValueError, '2,000,000.*"curvature_prop"'),
    ],
)
def test_what_has_no_curvature_is_refused(model, params, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(fisher_estimator(l2(model), "exact"), params)


@pytest.mark.parametrize("loss", [lambda x: losses.convex(abs)(x), lambda x: cross_entropy(x, 0)])
def test_complex_outputs_are_refused(loss):
    with pytest.raises(TypeError, match="complex"):
        blocks_of(lambda w: loss(X[0] @ w * 1j).real.sum(), W)


def test_real_weight_among_complex_activations_has_the_exact_diagonal():
    x = normal(3, 2) + 1j * normal(3, 2, seed=1)

    def model(p):
        return jnp.imag(x @ p["w"] * p["s"])

    params = {"s": np.ones(1), "w": np.ones((2, 1))}
    expected = np.r_[(x.imag.sum(1) ** 2).sum(), (x.imag**2).sum(0)]
    assert_close(dense_factors(l2(model), params), np.diag(expected), 1e-6)
    assert "complex" in blocks_of(l2(model), params)["w"]["reason"]
