import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxcurv import fisher_estimator, identity_loss, losses
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.dense_answers import (
    arrays,
    assert_close,
    dense_factors,
    gauss_newton,
    jacobian,
    l2,
    normal,
    within_blocks,
)

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
PARAMS = arrays(w0=(3, 4), b0=(4,), s=(4,), w1=(4, 3), b1=(3,))
BLOCKS = within_blocks(PARAMS, "w0 b0", "w1 b1")
X, Y = normal(5, 3), np.array([0, 2, 1, 1, 2])
MASK = np.array([1.0, 0.0, 1.0, 1.0, 0.0])


def mlp(p, x):
    return (jnp.tanh(x @ p["w0"] + p["b0"]) * p["s"]) @ p["w1"] + p["b1"]


def mean_loss(p, x, y):
    return cross_entropy(mlp(p, x), y).mean()


def factors(loss_fn, params, *args, mode="exact", **options):
    return fisher_estimator(loss_fn, mode, **options)(params, *args, key=KEY).factors


def reference_mlp(p, x, y):
    h = jax.nn.sigmoid(jnp.tanh(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"])
    return cross_entropy(h @ p["w2"] + p["b2"], y).mean()


def reference_cnn(p, x, y):
    for i, stride, padding in [(0, 1, "SAME"), (1, 2, "VALID")]:
        x = lax.conv_general_dilated(
            x, p[f"w{i}"], (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jnp.tanh(x + p[f"b{i}"])
    return cross_entropy(x.mean((1, 2)) @ p["w2"] + p["b2"], y).mean()


def reference_sequence(p, x, y):
    h = jnp.cumsum(jnp.tanh(x @ p["w0"] + p["b0"]), 1)
    return losses.squared_error(h @ p["w1"] + p["b1"], y).mean()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss_fn", [reference_mlp, reference_cnn, reference_sequence])
def test_factors_match_curvlinops(loss_fn, reference):
    data = reference(loss_fn.__name__.removeprefix("reference_"))

    def group(name):
        return {k.split("/")[1]: x for k, x in data.items() if k.startswith(f"{name}/")}

    names = {k.split("/")[0] for k in data if k.startswith("kfac_")}
    assert names
    for name in names:
        estimate = fisher_estimator(loss_fn, name.split("_")[1], sharing=name.split("_")[2])

        @jax.jit
        def product(params, estimate=estimate):
            return estimate(params, data["x"], data["y"]).factors @ group("v")

        assert_close(product(group("params")), group(name))


@pytest.mark.parametrize("mode", ["exact", "EXACT_ggn"])
def test_kfac_is_exact_for_one_example(mode):
    j = jacobian(lambda p: mlp(p, X[0]), PARAMS)
    p = np.asarray(jax.nn.softmax(jax.jit(mlp)(PARAMS, X[0])))
    expected = j.T @ (np.diag(p) - np.outer(p, p)) @ j
    assert_close(dense_factors(mean_loss, PARAMS, X[:1], Y[:1], mode=mode), expected * BLOCKS)


def test_kfac_is_exact_for_linear_regression_with_a_regulariser_on_top():
    params, inputs = arrays(w=(3, 2), z=(2,)), np.c_[X, np.ones(5)]

    def loss_fn(p):
        y = X @ p["w"] + p["z"]
        return losses.squared_error(y, X[:, :2]).mean() + jnp.linalg.norm(0 * y) + (y**4).sum()

    assert_close(dense_factors(loss_fn, params), np.kron(inputs.T @ inputs, np.eye(2)) * 2 / 10)


def test_exact_mode_keeps_the_positions_of_a_sequence_apart():
    x, w = normal(1, 3, 2), normal(2, 2)
    # The output at step t sums t + 1 rows, so the rows' cotangents meet 3, 2 and 1 outputs.
    expected = np.kron(x[0].T @ x[0] / 3, 6 * np.eye(2))
    assert_close(dense_factors(l2(lambda w: jnp.cumsum(x @ w, 1)), w), expected)


REDUCTIONS = {
    "mean": (jnp.mean, np.full(5, 1 / 5)),
    "sum": (jnp.sum, np.ones(5)),
    "masked": (lambda x: (x * MASK).sum() / MASK.sum(), MASK / 3),
}


def weighted_loss(p, weights):
    return cross_entropy(mlp(p, X), Y) @ weights


@functools.cache
def weighted_estimator(mode, num_samples=1):
    estimate = fisher_estimator(weighted_loss, mode, num_samples=num_samples)
    return jax.jit(lambda weights: estimate(PARAMS, weights, key=KEY).factors.to_dense())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_reduction_sets_the_weights(reduction):
    reduce, weights = REDUCTIONS[reduction]
    j, logits = jacobian(lambda p: mlp(p, X), PARAMS), jax.jit(mlp)(PARAMS, X)
    p = np.asarray(jax.nn.softmax(logits))
    hessians = p[:, None] * np.eye(3) - p[:, None] * p[..., None]
    expected = np.einsum("n,noi,nop,npj->ij", weights, j, hessians, j)
    actual = dense_factors(lambda p: reduce(cross_entropy(mlp(p, X), Y)), PARAMS)
    assert_close(actual, weighted_estimator("exact")(weights))
    # The rows of biases hold G itself, and a scale has the exact diagonal.
    assert_close(np.diag(actual)[:11], np.diag(expected)[:11])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("mode", ["gradients", "curvature_prop", "curvature_prop_GGN"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_random_mode_converges_to_the_exact_one(mode, reduction):
    weights = REDUCTIONS[reduction][1]
    exact = weighted_estimator("exact")(weights)
    assert_close(weighted_estimator(mode, 10_000)(weights), exact, tolerance=0.02)


def test_negative_weight_counts_as_zero():
    estimate = weighted_estimator("exact")
    assert_close(estimate(2 * MASK - 1), estimate(MASK))


def test_key_decides_the_draw():
    estimate = fisher_estimator(mean_loss)
    keys = jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)
    a, b, c = (estimate(PARAMS, X, Y, key=key).factors.blocks["w1"]["g"] for key in keys)
    assert_close(a, b)
    assert np.abs(a - c).max() > 1e-3


def test_identity_loss_gives_loss_aux_gradient_and_the_empirical_fisher():
    def per_example(p, x):
        return jnp.abs(mlp(p, x)).sum(1) ** 1.5

    def loss_fn(p, x):
        ignored = losses.l2_loss(mlp(p, 2 * x))
        return identity_loss(per_example(p, x), "mean") + p["s"].sum(), {"ignored": ignored}

    estimate = fisher_estimator(loss_fn, "empirical", has_aux=True, compute_params_stats=True)
    out, j = estimate(PARAMS, X), jacobian(lambda p: per_example(p, X), PARAMS)
    (loss, aux), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(PARAMS, X)
    assert_close([out.loss, out.aux, out.grads], [loss, aux, grads])
    assert_close(out.params_stats, j.mean(0))
    assert_close(
        np.diag(jax.jit(type(out.factors).to_dense)(out.factors))[:11], (j**2).mean(0)[:11]
    )


def test_params_stats_carries_every_column_of_the_root():
    estimate = fisher_estimator(
        lambda p: 3 * l2(mlp)(p, X), "exact", compute_params_stats=True, wrt=False
    )
    assert_close(estimate(PARAMS).params_stats, 3 * jacobian(lambda p: mlp(p, X).sum(), PARAMS))


def test_separate_losses_add_without_cross_terms():
    def parts(p, x):
        y = mlp(p, x)
        return y, jnp.sin(y[:, :2])

    def loss_fn(p, x):
        first, second = parts(p, x)
        return losses.l2_loss(first).sum() + 2 * losses.squared_error(second).sum()

    expected = gauss_newton(lambda p: jnp.hstack(parts(p, X[:1])) * np.r_[1, 1, 1, 2, 2], PARAMS)
    assert_close(dense_factors(loss_fn, PARAMS, X[:1]), expected * BLOCKS)


SEQUENCES, TARGETS = normal(2, 4, 3), np.array([[0, 1, 2, 1], [2, 2, 0, 1]])


def in_scan(p, x, y):
    def step(total, batch):
        return total + mean_loss(p, *batch) / 4, None

    return lax.scan(step, 0.0, (x.swapaxes(0, 1), y.T))[0]


PLACES = {
    "scan": in_scan,
    "vmap": lambda p, x, y: jax.vmap(lambda x, y: mean_loss(p, x, y))(x, y).mean(),
    "two_vmaps": lambda p, x, y: jax.vmap(jax.vmap(lambda *a: mean_loss(p, *a)))(x, y).mean(),
    "remat_and_jit": jax.jit(jax.checkpoint(mean_loss)),
    "cond": lambda p, x, y: lax.cond(y[0, 0] == 0, mean_loss, lambda *a: 2 * in_scan(*a), p, x, y),
}


@functools.cache
def sequence_factors(sharing):
    return factors(mean_loss, PARAMS, SEQUENCES, TARGETS, sharing=sharing)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("place", "sharing"),
    [*((place, "expand") for place in PLACES), ("scan", "reduce"), ("two_vmaps", "reduce")],
)
def test_loss_may_sit_anywhere(place, sharing):
    actual = factors(PLACES[place], PARAMS, SEQUENCES, TARGETS, sharing=sharing)
    assert_close(actual, sequence_factors(sharing))


def test_mark_around_a_mark_counts_once():
    def nested(w):
        return identity_loss(losses.l2_loss(X @ w), "sum")

    w = normal(3)
    expected = X.T @ X / 5 * np.sum((X @ w) ** 2)
    assert_close(dense_factors(nested, w, mode="empirical"), expected)


def test_input_derivative_in_the_loss_is_a_transposed_use():
    params = arrays(w=(3, 4), v=(4,))

    def slopes(p, x):
        return jax.vmap(jax.grad(lambda x: jnp.tanh(x @ p["w"]) @ p["v"]))(x)

    actual = factors(l2(slopes), params, X[:1], wrt={"w": True, "v": False}, strict=True)
    x, w, v = X[0], params["w"], params["v"]
    h = np.tanh(x @ w)
    delta, bent = v * (1 - h**2), w * (-2 * v * h * (1 - h**2))
    pairs = (np.outer(x, x), bent.T @ bent), (np.eye(3), np.outer(delta, delta))
    a, g = sum(a * np.trace(g) for a, g in pairs), sum(g * np.trace(a) for a, g in pairs)
    assert_close(actual.kronecker("w"), (a / np.trace(a), g))


def test_batch_norm_does_not_cancel_the_exact_mode():
    x, w = normal(256, 3), normal(3, 2)

    def normalize(y):
        return jax.nn.standardize(y, 0)

    g = jacobian(normalize, x @ w).reshape(-1, 2)
    actual = factors(l2(lambda w: normalize(x @ w)), w).kronecker("params")[1]
    assert_close(actual, g.T @ g, tolerance=0.05)


def test_rows_all_counts_masked_rows():
    inputs = np.c_[X, np.ones(5)]
    for rows, counted in [("all", inputs), ("live", inputs[MASK > 0])]:
        a, _ = factors(weighted_loss, PARAMS, MASK, rows=rows).kronecker("w0")
        assert_close(a, counted.T @ counted / len(counted))


def test_row_counts_if_any_pass_reaches_it():
    x, gates = normal(3, 2), np.array([[1.0, 0.0], [0.0, 1.0], [0.0, 0.0]])
    a, _ = factors(l2(lambda w: x @ w * gates), np.eye(2)).kronecker("params")
    assert_close(a, x[:2].T @ x[:2] / 2)


def test_factors_of_two_batches_add_to_those_of_both():
    def total(p, x, y):
        return cross_entropy(mlp(p, x), y).sum()

    parts = [factors(total, PARAMS, X[part], Y[part]) for part in (slice(2), slice(2, 5))]
    assert_close(jax.tree.map(np.add, *parts), factors(total, PARAMS, X, Y))


def test_unused_parameters_are_listed_or_get_no_curvature():
    params = {"head": {"bias": np.ones(1), "kernel": np.ones(1)}, "w": normal(3, 1)}

    def loss_fn(p):
        return losses.l2_loss(X @ p["w"]).sum() + p["head"]["bias"].sum()

    with pytest.raises(ValueError, match=r"head/bias\n  head/kernel\n.*allow_unused=True"):
        factors(loss_fn, params)
    assert_close(dense_factors(loss_fn, params, allow_unused=True), np.pad(X.T @ X, (2, 0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "sampled"}, '"gradients", "empirical", .*"exact_GGN"'),
        ({"sharing": "sum"}, '"expand" or "reduce"'),
        ({"rows": None}, '"live" or "all"'),
        ({"num_samples": 0}, "num_samples=0"),
        ({"max_factor_size": 1.5}, "max_factor_size=1.5"),
    ],
)
def test_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        fisher_estimator(mean_loss, **options)


def in_custom_rule(p, x, y):
    f = jax.custom_jvp(lambda p: mean_loss(p, x, y))
    f.defjvps(lambda tangent, result, p: ravel_pytree(tangent)[0].sum())
    return f(p)


@pytest.mark.parametrize(
    ("loss_fn", "options", "error", "message"),
    [
        (lambda p, x, y: abs(mlp(p, x)).sum(), {}, ValueError, "ends in `abs`"),
        (lambda *a: lax.stop_gradient(mean_loss(*a)), {}, ValueError, "no marked loss"),
        (lambda p, x, y: cross_entropy(mlp(p, x), y), {}, TypeError, r"scalar.*\[5\]"),
        (lambda *a: (mean_loss(*a), 1), {}, TypeError, "pass has_aux=True"),
        (mean_loss, {"has_aux": True}, TypeError, "did not return a pair"),
        (mean_loss, {"mode": "gradients"}, ValueError, "key is missing"),
        (lambda p, x, y: identity_loss(mlp(p, x), 0), {}, ValueError, 'distribution.*"empirical"'),
        (mean_loss, {"wrt": {"w0": True}}, ValueError, "wrt does not fit"),
        (mean_loss, {"axis_name": "batch"}, ValueError, "no enclosing map binds 'batch'"),
        (in_custom_rule, {}, ValueError, "inside `custom_jvp_call`"),
    ],
)
def test_misuse_is_refused_at_trace_time(loss_fn, options, error, message):
    estimate = fisher_estimator(loss_fn, **{"mode": "exact", **options})
    with pytest.raises(error, match=message):
        jax.eval_shape(estimate, PARAMS, X, Y)
