"""`kfac` keeps a parameter by which the loss divides from crossing zero."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax import lax

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import divisors
from tests.optim.problems import mlp, new_layers, stepper, train, trainer

POLES = {
    "quotient": lambda z, s: z / s,
    "reciprocal": lambda z, s: z * (1 / s),
    "power": lambda z, s: z * s**-2,
    "root": lambda z, s: z * lax.rsqrt(s),
    "guarded": lambda z, s: z / (2 * s**2 + 1e-8),
    "clipped": lambda z, s: z / jnp.clip(s, 1e-3, 0.5),
    "logarithm": lambda z, s: z * jnp.log(abs(s)),
    "density": lambda z, s: jnp.exp(-((z / s) ** 2)) / s,
    "noise and its logarithm": lambda z, s: z * s + jnp.log(s),
    "root of a variance": lambda z, s: z * jnp.sqrt(s),
    "picked": lambda z, s: z / s[(z > 0).astype(int)],
    "of a sample": lambda z, s: (z - lax.stop_gradient(2 * z * s)) / s,
    "in a scan": lambda z, s: lax.map(lambda row: row / s, z),
    "compiled": jax.jit(lambda z, s: z / s),
}
OTHERS = {
    "factor": lambda z, s: z * s / 2,
    "log scale": lambda z, s: z / jnp.exp(s),
    "shifted": lambda z, s: z / (1 + s),
    "one entry of a function": lambda z, s: z / (2 * s)[0] + (2 * s)[1],
    "log of a weight's size": lambda z, s: z * s + jnp.log(s**2 + 1e-8),
    "root of a weight's square": lambda z, s: z * s + jnp.sqrt(s * s + 1e-8),
    "norm": lambda z, s: z * s / jnp.linalg.norm(s),
    "root of its positive part": lambda z, s: z * s + jnp.sqrt(jnp.maximum(s, 1e-8)),
    "sinc": lambda z, s: jnp.sin(s * z) / s,
    "annuity": lambda z, s: ((1 + s) ** z - 1) / s,
    "extreme value": lambda z, s: (1 + 1 / s) * jnp.log(1 + s * z),
}


def masks(f):
    def loss(p, x):
        return jnp.mean((f(x @ p["w"], p["s"]) - 1) ** 2)

    params = {"w": jnp.ones((3, 2)), "s": jnp.ones(2)}
    found = divisors.entries(Options(loss).trace(params, (jnp.ones((4, 3)),)))
    return {name: x.tolist() for name, x in found.items()}


@pytest.mark.parametrize("name", POLES | OTHERS)
def test_a_pole_is_found_unless_the_parameter_may_have_to_pass_zero(name):
    assert masks((POLES | OTHERS)[name]) == ({"s": [True, True]} if name in POLES else {})


def test_only_the_entries_of_a_vector_that_divide_are_found():
    assert masks(lambda z, s: z / s[1] + s[0]) == {"s": [False, True]}
    assert masks(lambda z, s: (lambda a, b: z / a + b)(*s)) == {"s": [True, False]}


@pytest.mark.slow
def test_a_variational_deviation_stays_positive_and_is_the_posteriors():
    def loss(p, x, y, noise):
        mean, deviation = p
        prior = jnp.sum((mean**2 + deviation**2) / 2 - jnp.log(deviation))
        return jnp.mean((x @ (mean + deviation * noise) - y) ** 2) / 0.18 + prior / 200

    rng = np.random.default_rng(0)
    x, noise = np.float32(rng.normal(size=(1000, 64, 8))), np.float32(rng.normal(size=(1000, 8)))
    y = np.float32(x.sum(2) + 0.3 * rng.normal(size=x.shape[:2]))
    run = trainer(loss, schedule=lambda n: 1 - n / 1000)
    found, losses = run(jnp.stack([jnp.zeros(8), jnp.full(8, 0.3)]), x, y, noise)
    assert np.isfinite(losses).all()
    assert np.median(found[1]) == pytest.approx((200 / 0.09 + 1) ** -0.5, rel=0.2)


def contrastive(temperature):
    def loss(p, *views):
        a, b = (z / jnp.linalg.norm(z, axis=1, keepdims=True) for z in map(mlp, p["nets"], views))
        logits = a @ b.T / temperature(p["t"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(a))).mean()

    return trainer(loss)


@pytest.mark.slow
def test_a_temperature_is_learned_as_well_as_its_logarithm():
    raw, logarithmic, ends = contrastive(lambda t: t), contrastive(jnp.exp), []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(400, 128, 8))
        views = np.float32([x, x @ rng.normal(size=(8, 8)) / 3] + 0.03 * rng.normal(size=x.shape))
        nets, start = [new_layers(rng, 8, 32, 16) for _ in views], jnp.float32(0.07)
        params, losses = raw({"nets": nets, "t": start}, *views)
        assert params["t"] > 0 and losses.max() < 2 * losses[0]
        expected = logarithmic({"nets": nets, "t": jnp.log(start)}, *views)[1]
        ends.append(losses[-100:].mean() / expected[-100:].mean())
    assert np.median(ends) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-3, 1e-2])
def test_a_deviation_far_below_its_start_is_reached_with_no_spike(unit):
    def loss(p, x, y):
        return jnp.mean((mlp(p["net"], x) - y) ** 2) / (2 * p["s"] ** 2) + jnp.log(p["s"])

    run = trainer(loss)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = np.float32(rng.normal(size=(600, 128, 4)))
        y = np.float32(unit * (x[..., :1] + 0.1 * rng.normal(size=(600, 128, 1))))
        params, losses = run({"net": new_layers(rng, 4, 1), "s": jnp.ones(())}, x, y)
        assert losses.max() < losses[0] + 1
        assert params["s"] == pytest.approx(0.1 * unit, rel=0.1)


@pytest.mark.slow
def test_box_and_coxs_power_passes_zero():
    def loss(p, y):
        z = (y ** p["power"] - 1) / p["power"]
        jacobian = (p["power"] - 1) * jnp.log(y)
        return -jnp.mean(jax.scipy.stats.norm.logpdf(z, p["mean"], jnp.exp(p["scale"])) + jacobian)

    y = np.float32((1 - 0.5 * 0.4 * np.random.default_rng(0).normal(size=1000)) ** -2)
    start = {"power": jnp.ones(()), "mean": jnp.zeros(()), "scale": jnp.zeros(())}
    found = train(jaxcurv.kfac(loss, (y,), schedule=lambda n: 1 - n / 400), 400, loss, start, (y,))
    assert found[0]["power"] == pytest.approx(scipy.stats.boxcox(y)[1], abs=0.02)


@pytest.mark.slow
def test_a_policys_deviation_narrows_and_stays_positive():
    def loss(p, x, noise):
        mean = mlp(p["net"], x)
        action = lax.stop_gradient(mean + p["s"] * noise)
        log_density = jax.scipy.stats.norm.logpdf(action, mean, p["s"]).sum(1)
        return jaxcurv.losses.score_function(log_density, (action - x[:, :1])[:, 0] ** 2).mean()

    rng = np.random.default_rng(0)
    x, noise = (np.float32(rng.normal(size=(300, 64, n))) for n in (4, 1))
    params = {"net": new_layers(rng, 4, 1), "s": jnp.ones(())}
    tx = jaxcurv.kfac(loss, (x[0], noise[0]))

    def step(carry, batch):
        carry, _ = stepper(tx, loss)(carry, batch)
        return carry, carry[0]["s"]

    (found, _), deviations = lax.scan(step, (params, tx.init(params)), (x, noise))
    assert deviations.min() > 0 and deviations[-1] < 0.1
    np.testing.assert_allclose(found["net"][0][0][:, 0], [1, 0, 0, 0], atol=0.05)
