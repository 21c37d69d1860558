import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxcurv
from jaxcurv import identity_loss, losses
from tests.dense_answers import assert_close, dense_factors, normal

pytestmark = pytest.mark.usefixtures("x64")

LOGITS = normal(4, 3)
LABELS = np.array([0, 2, 1, 2])
SOFT = np.abs(normal(4, 3, seed=1))
ALLOWED = np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1], [0, 1, 1]], bool)
INTEGER = "softmax_cross_entropy_with_integer_labels"

CALLS = {
    "soft": ("softmax_cross_entropy", SOFT / SOFT.sum(1, keepdims=True), {}),
    "unnormalized": ("softmax_cross_entropy", SOFT, {}),
    "boolean": ("softmax_cross_entropy", np.eye(3, dtype=bool)[LABELS], {}),
    "soft_where": ("softmax_cross_entropy", SOFT * ALLOWED, {"where": ALLOWED}),
    "soft_axis": ("softmax_cross_entropy", SOFT, {"axis": 0}),
    "integer": (INTEGER, LABELS, {}),
    "uint8": (INTEGER, LABELS.astype(np.uint8), {}),
    "negative": (INTEGER, LABELS - 3, {}),
    "integer_where": (INTEGER, LABELS, {"where": ALLOWED}),
    "integer_axes": (INTEGER, np.array(7), {"axis": (0, 1)}),
    "sigmoid": ("sigmoid_binary_cross_entropy", SOFT / 3, {}),
    "sigmoid_boolean": ("sigmoid_binary_cross_entropy", ALLOWED, {}),
    "squared_error": ("squared_error", SOFT, {}),
    "no_targets": ("l2_loss", None, {}),
}


def block_and_hessian(loss, mode, **options):
    """With one row of inputs, 1, the block of a weight is the curvature of the loss itself."""

    def loss_fn(w):
        return loss((jnp.ones(1) @ w).reshape(LOGITS.shape)).sum()

    def one_example(w):
        return jax.vmap(loss_fn, axis_size=1)(w[None]).sum()

    w = LOGITS.reshape(1, -1)
    actual = dense_factors(one_example, w, mode=mode, key=jax.random.key(0), **options)
    return actual, jax.jit(jax.hessian(loss_fn))(w).reshape(w.size, w.size)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", CALLS)
def test_value_gradient_and_curvature_are_those_of_optax(case):
    name, labels, options = CALLS[case]
    ours, theirs = getattr(losses, name), getattr(optax.losses, name)
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)

    def loss_fn(w, loss=ours):
        def of_example(x):
            return loss((x @ w).reshape(LOGITS.shape), labels, **options)

        return jax.vmap(of_example)(jnp.ones((1, 1))).sum()

    @jax.jit
    def compare(w):
        exact = jaxcurv.fisher_estimator(loss_fn, "exact")(w)
        empirical = jaxcurv.fisher_estimator(loss_fn, "empirical", compute_params_stats=True)(w)
        actual = exact.loss, exact.grads, empirical.params_stats, exact.factors.kronecker("params")
        plain = functools.partial(loss_fn, loss=theirs)
        loss, grads = jax.value_and_grad(plain)(w)
        return actual, (loss, grads, grads, 1.0, jax.hessian(plain)(w))

    assert_close(*compare(LOGITS.reshape(1, -1)))


def huber(x):
    return losses.convex(optax.huber_loss)(x, SOFT, delta=1.0)


def log_sum_exp(x):
    return losses.convex(lambda x, scale: jax.nn.logsumexp(scale * x, -1))(x, SOFT)


@pytest.mark.parametrize("loss", [huber, log_sum_exp])
def test_convex_loss_has_its_hessian_as_curvature(loss):
    assert_close(*block_and_hessian(loss, "exact_GGN"))


def poisson(x):
    def sampler(key, x):
        return jax.random.poisson(key, jnp.exp(x))

    return losses.convex(lambda x, y: jnp.exp(x) - y * x, sampler=sampler)(x, ALLOWED * 1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: losses.softmax_cross_entropy(x, SOFT),
        lambda x: losses.sigmoid_binary_cross_entropy(x, ALLOWED),
        lambda x: losses.squared_error(x, SOFT),
        poisson,
    ],
)
def test_sampler_has_the_hessian_as_covariance(loss):
    assert_close(*block_and_hessian(loss, "gradients", num_samples=4000), tolerance=0.1)


def test_gaussian_has_the_normal_density_and_fisher():
    def loss_fn(w):
        y = jnp.ones((1, 1)) @ w
        return losses.gaussian_negative_log_likelihood(y[:, 0], np.array([2.0]), y[:, 1]).sum()

    w = np.array([[0.5, np.log(4)]])
    assert_close(jax.jit(loss_fn)(w), -jax.scipy.stats.norm.logpdf(2, 0.5, 2))
    assert_close(dense_factors(loss_fn, w), np.diag([1 / 4, 1 / 2]))
    sampled = dense_factors(loss_fn, w, mode="gradients", key=jax.random.key(0), num_samples=9000)
    assert_close(sampled, np.diag([1 / 4, 1 / 2]), tolerance=0.1)
    gradient = jax.jit(jax.grad(loss_fn))(w)
    assert_close(dense_factors(loss_fn, w, mode="empirical"), np.outer(gradient, gradient))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.hessian,
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: lambda x: jax.vmap(f, 2)(jnp.dstack([x, 2 * x])),
        lambda f: jax.grad(lambda x: lax.map(jax.checkpoint(f), jnp.stack([x, 2 * x])).sum()),
        lambda f: lambda x: jax.export.export(jax.jit(f))(x).call(x),
    ],
)
def test_mark_changes_nothing_under_a_transformation(transform):
    def result(module):
        return jax.jit(transform(lambda x: getattr(module, INTEGER)(x, LABELS).mean()))(LOGITS)

    assert_close(result(losses), result(optax))


def test_mark_costs_no_operations():
    def flops(module):
        f = jax.value_and_grad(lambda x, y: module.softmax_cross_entropy(x, y).mean())
        return jax.jit(f).lower(LOGITS, SOFT).compile().cost_analysis()["flops"]

    assert flops(losses) == flops(optax)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("sum", "SUM", 0), 4), (("Mean", 1, np.int32(1)), 2), (("none", "None", 2), [1, 3])],
)
def test_identity_loss_reduces(names, expected):
    for name in names:
        np.testing.assert_array_equal(identity_loss(np.array([1.0, 3.0]), name), expected)


@pytest.mark.parametrize("reduction", ["max", 3, -1, None, True, 1.0, ["sum"]])
def test_identity_loss_refuses_other_reductions(reduction):
    with pytest.raises(TypeError, match=r"reduction=.*is not known"):
        identity_loss(np.ones(2), reduction)


@pytest.mark.parametrize("x", [np.arange(2), np.ones(2, bool), 1j, 1, "1", None])
def test_identity_loss_refuses_what_is_not_floating_point(x):
    with pytest.raises(TypeError, match="floating-point"):
        identity_loss(x)


def test_losses_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="one loss for each example"):
        losses.convex(lambda x: x.sum(0))(LOGITS)
    with pytest.raises(ValueError, match="Make them equal"):
        losses.gaussian_negative_log_likelihood(LOGITS, LOGITS[:, :1], 0.0)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.data())
def test_values_and_hessians_are_optaxs_over_generated_shapes(data):
    names = "softmax_cross_entropy sigmoid_binary_cross_entropy l2_loss squared_error"
    name = data.draw(
        st.sampled_from(
            [
                *names.split(),
                "softmax_cross_entropy_with_integer_labels",
                *["softmax_cross_entropy"] * 3,
            ]
        )
    )
    shape = data.draw(st.lists(st.integers(2, 3), min_size=1, max_size=3))
    rng, options = np.random.default_rng(data.draw(st.integers(0, 9))), {}
    raters = data.draw(st.sampled_from([[], [2], [3]])) if name.endswith("entropy") else []
    labels = rng.random(raters + shape)
    if name.startswith("softmax"):
        axis = data.draw(st.integers(-len(shape), len(shape) - 1))
        where = (rng.random(shape) < 0.7) | (np.indices(shape)[axis] == 0)
        options = {"axis": axis, "where": where if data.draw(st.booleans()) else None}
        labels = np.zeros(np.delete(shape, axis), int) if name.endswith("labels") else labels
    with jax.enable_x64():
        z = rng.normal(size=shape)
        ours, theirs = (functools.partial(getattr(x, name), **options) for x in (losses, optax))
        try:
            expected = jax.jit(theirs)(z, labels)
        except (TypeError, ValueError):
            assume(False)
        assume(np.isfinite(expected).all())
        np.testing.assert_allclose(jax.jit(ours)(z, labels), expected)
        hessian = jax.jit(jax.hessian(lambda z: theirs(z, labels).sum()))(z)
        found = jaxcurv.ggn(lambda z: ours(z, labels).sum(), z).to_dense()
        np.testing.assert_allclose(found.ravel(), hessian.ravel(), atol=1e-10)
