import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxcurv import Lop, Rop, gradients
from tests.dense_answers import arrays, assert_close, jacobian, normal

pytestmark = pytest.mark.usefixtures("x64")

X = arrays(w=(2, 3), b=(3,), ignored=(2,))


def f(x, sin=jnp.sin):
    y = sin(x["w"] * x["b"])
    return y, {"total": y.sum() * x["b"][0]}


def sine_with_rule(rule):
    sin = jax.custom_vjp(lambda x: jnp.sin(x))
    sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (rule(g) * jnp.cos(x),))
    return sin


@pytest.mark.parametrize("sin", [jnp.sin, jax.jit(sine_with_rule(lambda g: g))])
def test_products_match_the_dense_jacobian(sin):
    dense = jacobian(lambda x: ravel_pytree(f(x))[0], X)
    u, v = (normal(2, 3), {"total": 2.0}), jax.tree.map(np.cos, X)

    @jax.jit
    def products(x):
        def g(x):
            return f(x, sin)

        return gradients(g, x), gradients(g, x, u), Lop(g, x, u), Rop(g, x, v)

    ones, weighted, left, right = products(X)
    assert_close(ones, dense.sum(0))
    assert_close([weighted, left], [np.r_[u[0].ravel(), 2] @ dense] * 2)
    assert_close(right, dense @ ravel_pytree(v)[0])
    assert jax.tree.structure(left) == jax.tree.structure(X)
    assert jax.tree.structure(right) == jax.tree.structure(u)


@pytest.mark.parametrize("sin", [jnp.sin, sine_with_rule(lambda g: g)])
def test_products_nest_to_the_third_derivative(sin):
    def third(x):
        return Rop(lambda x: Lop(lambda x: Rop(sin, x, 2.0), x, 3.0), x, 1.0)

    assert_close(jax.jit(third)(0.3), -6 * np.cos(0.3))


def test_integer_leaves_get_zeros():
    x = {"n": np.array([2, 3]), "x": np.array([1.0, 2.0])}

    def power(x):
        return x["x"] ** x["n"], x["n"] + 1

    assert_close(gradients(power, x), [0, 0, 2, 12])
    assert_close(Rop(power, x, x), [2, 24, 0, 0])


def accumulate(step):
    return lambda g: jax.lax.scan(lambda x, _: (step(x, g), None), jnp.zeros(2), length=3)[0]


@pytest.mark.parametrize(
    "rule", [accumulate(jnp.add), jnp.nan_to_num, lambda g: g / 2 - np.zeros(2) + g / 2]
)
def test_rop_accepts_any_linear_backward_rule(rule):
    product = jax.jit(lambda x: Rop(sine_with_rule(rule), x, x))(np.ones(2))
    assert_close(product, jax.jit(rule)(np.ones(2)) * np.cos(1))


@pytest.mark.parametrize(
    "rule",
    [
        lambda g: jnp.clip(g, -1, 1),
        lambda g: g / jnp.linalg.norm(g),
        lambda g: jnp.where(g > 0, g, 0),
        lambda g: g + 1,
        accumulate(lambda x, g: x * g + g),
        jnp.sign,
        jax.nn.relu,
    ],
)
def test_rop_refuses_a_backward_rule_that_is_not_linear(rule):
    with pytest.raises(ValueError, match="not linear in its cotangent"):
        jax.eval_shape(lambda x: Rop(sine_with_rule(rule), x, x), np.ones(2))


@pytest.mark.parametrize(
    ("product", "v", "message"),
    [
        (Rop, X | {"w": np.ones(3)}, r"w has shape \(3,\), not \(2, 3\)"),
        (Rop, {"w": X["w"], "b": X["b"]}, "ignored is missing"),
        (Rop, X | {"b": 1j * X["b"]}, "complex at b"),
        (Lop, (X["w"], {"total": 1.0, "extra": 1.0}), "1/extra is not expected"),
        (gradients, (X["b"], {"total": 1.0}), "grad_ys does not match"),
    ],
)
def test_mismatched_vector_is_refused_by_leaf(product, v, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x: product(f, x, v), X)
