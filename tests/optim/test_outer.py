"""`kfac` trains the parameters that enter a loss after its examples are summed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import outer
from tests.optim.problems import flat, mlp, on_two_devices, stepper, train, trainer
from tests.optim.test_unrecognised import LINEAR, NETWORK, X, Y, absolute


def squares(p, x, y):
    return jnp.mean((mlp(p, x) - y) ** 2)


def weighted(p, x, y):
    return squares(p["net"], x, y) * jnp.exp(-p["s"]) + p["s"]


def falling(count):
    return 1 - count / 400


# Each with the start at which it is 1.
VARIANCES = {
    "log variance": (jnp.exp, 0.0),
    "deviation": (jnp.square, 1.0),
    "softplus": (lambda s: jax.nn.softplus(s) ** 2, 0.5413),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("unit", [0.1, 1, 100])
@pytest.mark.parametrize("name", VARIANCES)
def test_a_noise_level_outside_the_sum_is_that_of_least_squares(name, unit):
    variance, start = VARIANCES[name]

    def loss(p, x, y):
        v = variance(p["s"])
        return jnp.sum((mlp(p["net"], x) - y) ** 2) / (2 * v) + len(x) / 2 * jnp.log(v)

    x, y = X[0], unit * Y[0]
    tx = jaxcurv.kfac(loss, (x, y), schedule=falling)
    found = train(tx, 400, loss, {"net": LINEAR, "s": jnp.float32(start)}, (x, y))[0]
    weights, (residual,), *_ = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)
    np.testing.assert_allclose(flat(found["net"]), weights[:, 0], atol=unit * 1e-3)
    assert variance(found["s"]) == pytest.approx(residual / len(x), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [0.1, 1, 1e3])
def test_each_tasks_learned_weight_is_its_inverse_noise_variance(unit):
    def loss(p, x, y):
        pairs = zip(p["nets"], (y, unit * y), strict=True)
        each = jnp.stack([squares(own, x, target) for own, target in pairs])
        return jnp.sum(each * jnp.exp(-p["s"]) + p["s"])

    found = trainer(loss)({"nets": [NETWORK, NETWORK], "s": jnp.zeros(2)}, X, Y)[0]
    np.testing.assert_allclose(jnp.exp(found["s"] / 2), [0.2, 0.2 * unit], rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unrecognised", "marked"])
def test_the_weighted_loss_may_be_of_any_kind(kind):
    def marked(p, x, y):
        return jaxcurv.losses.squared_error(mlp(p, x), y).mean()

    inner, noise = (marked, 0.2**2) if kind == "marked" else (absolute, 0.2 * np.sqrt(2 / np.pi))

    def loss(p, x, y):
        return inner(p["net"], x, y) * jnp.exp(-p["s"]) + p["s"]

    found = trainer(loss)({"net": NETWORK, "s": jnp.zeros(())}, X, Y)[0]
    assert jnp.exp(found["s"]) == pytest.approx(noise, rel=0.2)


@pytest.mark.slow
def test_a_loss_that_divides_by_a_frozen_parameter_is_measured():
    def loss(p, x, y):
        return squares(p["net"], x, y) / p["s"] ** 2

    params, args = {"net": LINEAR, "s": jnp.float32(2)}, (X[0], Y[0])
    tx = jaxcurv.kfac(loss, args, frozen={"net": False, "s": True})
    state = jax.jit(stepper(tx, loss))((params, tx.init(params)), args)[0][1]
    assert state.feedback.first_loss == pytest.approx(float(loss(params, *args)), rel=1e-5)


@pytest.mark.slow
def test_a_priors_own_mean_is_that_of_the_effects():
    def loss(p, ids, y):
        return jnp.mean((p["effects"][ids] - y) ** 2) + jnp.sum((p["effects"] - p["mean"]) ** 2) / 8

    ids = np.arange(64) % 8
    args, start = (ids, 5 + Y[0, :, 0]), {"effects": jnp.zeros(8), "mean": jnp.zeros(())}
    found = train(jaxcurv.kfac(loss, args, schedule=falling), 400, loss, start, args)[0]
    means = args[1].reshape(8, 8).mean(0)
    np.testing.assert_allclose(found["effects"], (means + means.mean()) / 2, atol=1e-3)
    assert found["mean"] == pytest.approx(means.mean(), abs=1e-3)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))
MULTIPLIED = {
    "stopped": lambda s, c: lax.stop_gradient(s) * c - s * lax.stop_gradient(c),
    "logarithm": lambda s, c: jnp.exp(lax.stop_gradient(s)) * c - s * lax.stop_gradient(c),
    "reversed": lambda s, c: reversed_gradient(s) * c,
}


@pytest.mark.parametrize("name", MULTIPLIED)
def test_a_lagrange_multiplier_is_refused_since_it_has_no_minimum_to_search_for(name):
    def loss(p, x, y):
        return squares(p["net"], x, y) + MULTIPLIED[name](p["s"], p["net"][0][0].sum())

    with pytest.raises(ValueError, match=r"  s\n.*Lagrange.*optax.partition"):
        jaxcurv.kfac(loss, (X[0], Y[0])).init({"net": LINEAR, "s": jnp.zeros(())})


def test_weights_from_a_softmax_are_no_multipliers():
    def loss(p, x, y):
        return jaxcurv.losses.l2_loss(mlp(p["net"], x), y).mean() * jax.nn.softmax(p["s"])[0]

    plan = Options(loss, any_loss=True).plan({"net": LINEAR, "s": jnp.zeros(2)}, (X[0], Y[0]))
    assert plan.outer == ["s"]


@pytest.mark.parametrize("closed", [False, True])
def test_a_network_under_an_unmarked_term_is_not_taken_for_weights_of_a_marked_one(closed):
    def loss(p, x, y):
        marked = jaxcurv.losses.squared_error(mlp(p["net"], x), y).mean()
        both = jnp.stack([marked, absolute(p["other"], *((X[0], Y[0]) if closed else (x, y)))])
        return jnp.sum(both * jnp.exp(-p["s"]) + p["s"])

    params = {"net": LINEAR, "other": NETWORK, "s": jnp.zeros(2)}
    with pytest.raises(ValueError, match=r"other/1/1\nOther terms do. Mark every term"):
        jaxcurv.kfac(loss, (X[0], Y[0])).init(params)


def test_nor_is_one_whose_mean_loss_is_hidden_in_a_call():
    hidden = jax.custom_jvp(absolute)
    hidden.defjvp(lambda values, tangents: jax.jvp(absolute, values, tangents))

    def loss(p, x, y):
        return squares(p["net"], x, y) + hidden(p["other"], x, y)

    with pytest.raises(ValueError, match=r"other/1/1\nOther terms do"):
        jaxcurv.kfac(loss, (X[0], Y[0])).init({"net": LINEAR, "other": NETWORK})


@pytest.mark.parametrize("distance", [1e-4, -0.03, 0.7])
def test_the_measured_curvature_of_a_quadratic_is_within_a_factor_of_two(distance):
    curvatures = jnp.array([1e-3, 50])

    def loss(p, x, y):
        return squares(p["net"], x, y) + curvatures @ (p["s"] - 2) ** 2 / 2

    params = {"net": LINEAR, "s": jnp.full(2, 2 + distance)}
    plan = Options(loss, allow_unused=True).plan(params, (X[0], Y[0]))
    shares = outer.curvature(plan.model, ["s"], None)["s"] / curvatures
    assert (shares > 0.5).all() and (shares < 1.001).all()


def test_the_estimator_names_them_and_so_does_describe():
    params = {"net": LINEAR, "s": jnp.zeros(())}
    with pytest.raises(ValueError, match=r"  s\nThey enter after .* Leave them out with wrt"):
        jaxcurv.fisher_estimator(weighted, "exact")(params, X[0], Y[0])
    assert "kfac measures" in jaxcurv.describe(weighted, params, X[0], Y[0]).rows[-1]["reason"]


def test_a_parameter_that_only_decays_is_still_refused():
    def loss(p, x, y):
        return weighted(p, x, y) + jnp.sum(p["idle"] ** 2)

    params = {"net": LINEAR, "s": jnp.zeros(()), "idle": jnp.ones(2)}
    with pytest.raises(ValueError, match=r"parameters:\n  idle\nRemove them"):
        jaxcurv.kfac(loss, (X[0], Y[0])).init(params)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_several_devices_take_the_steps_of_one(how):
    def loss(p, x, y):
        return squares(p["net"], x, y) / (2 * p["s"] ** 2) + jnp.log(p["s"])

    x, y, params = X[:10], Y[:10], {"net": NETWORK, "s": jnp.float32(0.03)}
    options = {"mode": "exact"} if how == "shard_map" else {}
    expected = trainer(loss, **options)(params, x, y)[0]
    found = on_two_devices(how, loss, params, x, y, **options)
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-3)
