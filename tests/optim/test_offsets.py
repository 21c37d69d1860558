"""On its defaults, `kfac` finds a log rate or a log scale that is far from where it starts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import offsets
from jaxcurv.optim.kfac.roles import Roles
from tests.optim.problems import dense, mlp, new_layers, stepper, trainer


def squares(z, y):
    return (jnp.exp(z[:, 0]) - y) ** 2


def laplace(z, y):
    return jaxcurv.identity_loss(abs(z[:, 0] - y) * jnp.exp(-z[:, 1]) + z[:, 1])


def normal(z, y):
    return jaxcurv.losses.gaussian_negative_log_likelihood(z[:, 0], y, z[:, 1])


def poisson(z, y):
    return jnp.exp(z[:, 0]) - y * z[:, 0]


def mixture(z, y):
    logits, means, scales = jnp.split(z, 3, 1)
    each = jax.nn.log_softmax(logits) + norm.logpdf(y[:, None], means, jnp.exp(scales))
    return jaxcurv.identity_loss(-jax.nn.logsumexp(each, 1))


def focal(z, y):
    log = jax.nn.log_softmax(z)[:, 0]
    return jaxcurv.identity_loss(-((1 - jnp.exp(log)) ** 2) * log * y)


@functools.cache
def fitter(each):
    mode = "empirical" if each in (laplace, mixture) else "gradients"
    return trainer(lambda layers, x, y: each(mlp(layers, x), y).mean(), mode=mode)


def outputs(each, width, draw, batch, hidden=()):
    """The outputs after 1,000 steps on `draw(rng, signal)`, and that signal, for new inputs."""
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(1000 + 1000 // batch, batch, 8)))
    signal = x @ rng.normal(size=8) / 6
    y = np.float32(draw(rng, signal))
    layers, _ = fitter(each)(new_layers(rng, 8, *hidden, width), x[:1000], y[:1000])
    return np.float64(mlp(layers, x[1000:].reshape(-1, 8))), signal[1000:].ravel()


def rms(x):
    return np.sqrt(np.mean(x**2))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("hidden", "batch"), [((), 32), ((), 4), ((16,), 32)])
def test_squared_errors_of_an_exponential_are_fitted_in_any_unit(hidden, batch):
    for unit in (1e-4, 1, 1e4, 1e8):

        def draw(rng, signal, unit=unit):
            return unit * (np.exp(signal) + 0.1 * rng.normal(size=signal.shape))

        z, signal = outputs(squares, 1, draw, batch, hidden)
        assert rms(z[:, 0] - np.log(unit) - signal) < 0.1, unit


@pytest.mark.slow
@pytest.mark.parametrize("each", [laplace, normal])
def test_a_location_and_a_log_scale_are_fitted_in_any_unit(each):
    for unit in (1e-4, 1, 1e4):

        def draw(rng, signal, unit=unit):
            noise = (rng.laplace if each is laplace else rng.normal)(size=signal.shape)
            return unit * (signal + 0.1 * noise)

        z, signal = outputs(each, 2, draw, 32)
        assert rms(z[:, 0] / unit - signal) < 0.05, unit
        assert rms(z[:, 1] / (1 + (each is normal)) - np.log(0.1 * unit)) < 0.3, unit


@pytest.mark.slow
def test_a_fitted_mixture_with_unused_components_stays_fitted():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(300, 32, 8)))
    y = np.float32(x[..., 0] + rng.choice([-2, 2], (300, 32)) + 0.3 * rng.normal(size=(300, 32)))
    w = np.zeros((8, 12), "f")
    w[0, 4:8] = 1
    b = np.float32([0, 0, -8, -8, -2, 2, 0, 1, *np.log([0.3, 0.3, 1, 1])])
    _, losses = fitter(mixture)([(w, b)], x, y)
    best = mixture(dense((w, b), x.reshape(-1, 8)), y.ravel()).reshape(300, 32).mean(1)
    assert (losses - best).mean() < 0.1


@pytest.mark.slow
def test_an_outlier_in_the_first_batch_does_not_undo_a_fitted_log_rate():
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.normal(size=(50, 32, 8))), np.float32(rng.normal(size=(8, 1)) / 6)
    z = (x @ w)[..., 0] + np.log(10)
    y = np.float32([[99999] + 31 * [10], *rng.poisson(np.exp(z[1:]))])
    _, losses = fitter(poisson)([(w, np.float32([np.log(10)]))], x, y)
    assert (losses - (np.exp(z) - y * z).mean(1)).max() < 2


@pytest.mark.cpu
@pytest.mark.slow
def test_replicas_and_a_mesh_find_the_log_rates_that_one_device_does():
    def loss(layers, x, y):
        return ((jnp.exp(mlp(layers, x)) - y) ** 2).mean()

    rng = np.random.default_rng(0)
    x, start = np.float32(rng.normal(size=(12, 64, 8))), new_layers(rng, 8, 16, 2)
    y = np.float32([1e3, 1e5]) * np.exp(x[..., :2] / 3)

    @functools.partial(jax.jit, static_argnums=3)
    def biases(layers, x, y, axis=None):
        tx = jaxcurv.kfac(loss, (x[0], y[0]), mode="exact", axis_name=axis)
        step = stepper(tx, lambda *args: jax.lax.pmean(loss(*args), axis or ()))
        return jax.lax.scan(step, (layers, tx.init(layers)), (x, y))[0][0][-1][1]

    expected = biases(start, x, y)
    np.testing.assert_allclose(expected, np.log([1e3, 1e5]), atol=2)
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (AxisType.Explicit,) * 2)):
        layers = jax.device_put(start, [(P(), P()), (P(None, "j"), P("j"))])
        found = biases(layers, *jax.device_put((x, y), (P(None, "i"), P(None, "i", "j"))))
    np.testing.assert_allclose(found, expected, rtol=1e-2)
    mesh, specs = jax.make_mesh((2,), ("i",), (AxisType.Auto,)), (P(), *[P(None, "i")] * 2)
    mapped = jax.shard_map(lambda *x: biases(*x, "i"), mesh=mesh, in_specs=specs, out_specs=P())
    np.testing.assert_allclose(mapped(start, x, y), expected, rtol=1e-2)


RNG = np.random.default_rng(0)
X, LAYERS = np.float32(RNG.normal(size=(9, 3))), new_layers(RNG, 3, 4, 2)


def shift(counts, wanted=True):
    """That of two log rates from 0, after the first few steps."""

    def loss(b, y):
        return (jnp.exp(b[None]) - y * b[None]).mean()

    start = np.zeros(2, "f")
    model = Options(loss).plan(start, (np.float32(counts),)).model
    section = offsets.Section(model, {"params": jnp.asarray(start)}, None)
    return offsets.shifts(section, jnp.asarray(wanted), jnp.int32(99), counts.size)["params"]


def test_a_log_rate_goes_most_of_the_way_to_the_log_of_the_mean_count():
    counts = RNG.poisson([1e3, 1e6], (9, 2))
    share = shift(counts) / np.log(counts.mean(0))
    assert np.all((share >= 0.9 / 2 ** (1 / 3)) & (share <= 0.9))
    assert not shift(counts, wanted=False).any()


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_minimum_that_is_near_or_at_infinity_is_left_to_the_steps(count):
    assert not shift(np.full((9, 2), count)).any()


@pytest.mark.parametrize(
    ("each", "found"),
    [
        (squares, True),
        (laplace, True),
        (normal, True),
        (poisson, True),
        (lambda z, y: (z[:, 0] - y) ** 2, False),
        (lambda z, y: optax.softmax_cross_entropy_with_integer_labels(z, 1 * (y > 0)), False),
    ],
)
def test_only_the_last_bias_is_an_offset_and_only_of_an_exponential(each, found):
    def loss(params, x):
        return each(
            dense((params["v"], params["c"]), jnp.exp(x @ params["w"] + params["b"][None])), x[:, 0]
        ).mean()

    params = dict(zip("wbvc", jax.tree.leaves(LAYERS), strict=True))
    plan = Options(loss).plan(params, (X,))
    assert Roles.of(plan, "wbvc").offsets == ({"c"} if found else set())
    assert not Roles.of(plan, "wbv").offsets


@pytest.mark.parametrize(
    ("each", "found"),
    [
        (laplace, True),
        (lambda z, y: jaxcurv.identity_loss(abs(z[:, 0] - y) / jnp.exp(z[:, 1]) + z[:, 1]), True),
        (mixture, False),
        (focal, False),
        (poisson, False),
    ],
)
def test_only_a_location_beside_its_scale_is_taken_for_outputs_in_other_units(each, found):
    layers = new_layers(np.random.default_rng(0), 3, 4, 3)
    plan = Options(lambda p, x: each(mlp(p, x), x[:, 0]).mean()).plan(layers, (X,))
    roles = Roles.of(plan, plan.model.params)
    assert len(roles.offsets) == 1
    assert roles.located == (roles.offsets if found else set())
