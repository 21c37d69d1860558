"""Custom rules, mutable arrays and platform branches give the derivatives that JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jaxcurv
from jaxcurv._tracing.reading import trace
from tests.dense_answers import (
    arrays,
    assert_close,
    blocks_of,
    dense_factors,
    gauss_newton,
    l2,
    normal,
    within_blocks,
)
from tests.programs import over_time, through_ref, with_jvp, with_vjp

W, X = normal(2, 2), normal(1, 2)


@jax.custom_vjp
def scaled_step(x, w, s):
    return (x * s) @ w


scaled_step.defvjp(
    lambda *args: (scaled_step(*args), args),
    lambda args, g: (None, (args[0] * args[2]).T @ g, 3 * (g @ args[1].T * args[0]).sum(0)),
)


def test_only_the_parameter_on_which_a_rule_departs_from_its_function_falls_back():
    params = arrays(s=(2,), w=(2, 2))

    def model(p):
        return scaled_step(X, p["w"], p["s"])

    assert "not the derivative" in blocks_of(l2(model), params)["s"]["reason"]
    expected = gauss_newton(model, params) * within_blocks(params, "w")
    assert_close(dense_factors(l2(model), params), expected, 1e-5)


def test_weight_whose_rule_scales_its_gradient_is_an_error_if_strict():
    with pytest.raises(ValueError, match="not the derivative"):
        blocks_of(l2(with_jvp(lambda w: X @ w, 0.5)), W, strict=True)


def test_use_whose_result_passes_through_a_ref_counts():
    def model(w, keep=through_ref):
        return keep(jnp.tanh(X @ w)) + 0.1 * X @ w

    plain = lambda w: model(w, lambda h: h)  # noqa: E731
    assert_close(dense_factors(l2(model), W), dense_factors(l2(plain), W), 1e-5)
    assert_close(jaxcurv.ggn(l2(model), W) @ W, gauss_newton(plain, W) @ W.ravel(), 1e-5)


def test_weights_of_the_losses_are_found_without_going_back_through_a_ref():
    def model(w):
        h = through_ref(jnp.stack([X @ w, X], 1))
        return over_time(lambda w, x: x @ w + w[0], w, h)

    weights = jax.jit(lambda: trace(l2(model), W, (), False).weights())()
    np.testing.assert_array_equal(weights, np.ones((1, 1, 2, 2)))


def test_loss_may_pass_through_a_ref():
    def loss_fn(w):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += 3 * l2(lambda w: X @ w)(w)
        return total[...]

    assert_close(dense_factors(loss_fn, W), 3 * np.kron(X.T @ X, np.eye(2)), 1e-5)


def test_operators_verification_and_backward_passes_leave_a_users_ref_alone():
    calls, backward = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.zeros(()))

    def count(g):
        backward[...] += 1
        return g

    def model(w):
        calls[...] += 1
        return X @ w

    jax.block_until_ready([op(l2(model), W) @ W for op in (jaxcurv.hessian, jaxcurv.ggn)])
    jaxcurv.describe(l2(model), W, verify=True)
    assert calls[...] == 0
    dense_factors(l2(lambda w: with_vjp(jnp.tanh, count)(X @ w)), W)
    assert backward[...] == 1


def test_another_platforms_kernel_is_not_lowered():
    def kernel(x, out):
        out[...] = jnp.tanh(x[...])

    fused = jax.custom_jvp(
        lambda x: pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    )
    fused.defjvp(lambda x, t: (fused(*x), t[0] / jnp.cosh(x[0]) ** 2))

    def model(w):
        return lax.platform_dependent(X @ w, tpu=fused, default=jnp.tanh)

    assert_close(dense_factors(l2(model), W), gauss_newton(lambda w: jnp.tanh(X @ w), W), 1e-5)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"])
def test_upgrade_flags_change_no_block(flag):
    if flag not in jax.config.values:
        pytest.skip(f"This release of JAX has no {flag}.")

    def model(w):
        inner = with_vjp(lambda x, w: x @ w) if "vjp" in flag else with_jvp(lambda x, w: x @ w)
        return jax.checkpoint(lambda w: with_vjp(jnp.tanh)(inner(X, w)))(w)

    expected, before = gauss_newton(lambda w: jnp.tanh(X @ w), W), jax.config.values[flag]
    jax.config.update(flag, True)
    try:
        assert_close(dense_factors(l2(model), W, strict=True), expected, 1e-5)
        assert_close(jaxcurv.ggn(l2(model), W) @ W, expected @ np.ravel(W), 1e-5)
    finally:
        jax.config.update(flag, before)
