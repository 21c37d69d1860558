"""On its defaults, `kfac` fits a normal likelihood with a learned variance in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.losses import gaussian_negative_log_likelihood as marked
from jaxcurv.optim.kfac import variances
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.sizes import sizes
from tests.optim.problems import mlp, new_layers, stepper, trainer


def plain(mean, y, log_variance):
    return -norm.logpdf(y, mean, jnp.exp(log_variance / 2))


def excess(each, unit, batch, hidden=(), shared=False):
    """The loss after 1,000 steps, less that of the true means and variances, on the last batches.

    A constant mean is about 2.5 higher. A `shared` log variance is a parameter of its own.
    """
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, batch, 8))
    means, spreads = np.split((np.tanh(x) if hidden else x) @ rng.normal(size=(8, 4)), 2, -1)
    deviations = 0.1 * unit * np.exp(spreads / 6 * (not shared))
    noise = rng.normal(size=means.shape)
    y = unit * means / 2 + deviations * noise
    layers = new_layers(rng, 8, *hidden, 2 if shared else 4)
    params, x, y = jax.tree.map(np.float32, ((layers, np.zeros(2) if shared else None), x, y))

    def loss(params, x, y):
        z, own = mlp(params[0], x), params[1]
        return each(z[:, :2], y, own[None] if shared else z[:, 2:]).mean()

    params, _ = trainer(loss)(params, x, y)
    least = noise**2 / 2 + np.log(deviations * np.sqrt(2 * np.pi))
    return loss(params, x[-100:].reshape(-1, 8), y[-100:].reshape(-1, 2)) - least[-100:].mean()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("each", "unit", "batch", "shared"),
    [
        (marked, 1e4, 32, False),
        (plain, 1e6, 256, False),
        (marked, 1e-4, 32, False),
        (plain, 1e6, 4, True),
    ],
)
def test_a_linear_model_finds_the_true_means_and_variances(each, unit, batch, shared):
    assert excess(each, unit, batch, shared=shared) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "shared"), [(1e5, False), (1e5, True), (1e-4, True)])
def test_a_network_fits_them_nearly_as_well_as_in_standard_units(unit, shared):
    standard = excess(marked, 1, 32, (16, 16), shared)
    # Rounding alone can move one run by 0.2.
    found = [excess(marked, x * unit, 32, (16, 16), shared) for x in (1, 1.01, 1.02)]
    assert np.median(found) < standard + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("batch", [32, 512])
def test_a_deviation_behind_a_softplus_does_not_keep_the_mean_from_large_targets(batch):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(512, 8)), 1e4 * rng.normal(size=(512, 2))
    y = 1e5 * (x @ rng.normal(size=(8, 2)) / 2 + 2) + noise
    params = [(rng.normal(size=(8, 2)) / 3, np.zeros(2)) for _ in range(2)]
    params, x, y = jax.tree.map(np.float32, (params, x, y))

    def loss(params, x, y):
        mean, s = (x @ w + b[None] for w, b in params)
        return -norm.logpdf(y, mean, jax.nn.softplus(s) + 1e-8).mean()

    batches = tuple(np.resize(z, (1000, batch, z.shape[1])) for z in (x, y))
    tx = jaxcurv.kfac(loss, (x[:batch], y[:batch]))
    (params, _), _ = jax.lax.scan(stepper(tx, loss), (params, tx.init(params)), batches)
    assert loss(params, x, y) < 0.05 - norm.logpdf(noise, 0, 1e4).mean()


@pytest.mark.slow
def test_targets_that_are_rarely_observed_do_not_undo_a_fit():
    def loss(layers, x, y, seen):
        mean, log_variance = jnp.split(mlp(layers, x), 2, 1)
        return (seen * plain(mean, y, log_variance)).mean()

    run, peaks = trainer(loss), []
    for seed in range(24):
        rng = np.random.default_rng(seed)
        x, layers = np.float32(rng.normal(size=(300, 32, 8))), new_layers(rng, 8, 32, 8)
        layers[1][0][:, 4:], layers[1][1][4:] = 0, np.log(0.01)
        means = np.reshape(mlp(layers, x.reshape(-1, 8))[:, :4], (300, 32, 4))
        y = np.float32(means + 0.1 * rng.normal(size=means.shape))
        seen = np.float32(rng.random(y.shape) < [1, 0.3, 0.03, 0.003])
        best = (seen * plain(means, y, np.full_like(y, np.log(0.01)))).mean((1, 2))
        peaks.append((run(layers, x, y, seen)[1] - best).max())
    assert np.max(peaks) < 2


PARAMS = {"w": jnp.full((3, 2), 0.5), "s": jnp.full(2, -1.0)}
X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("log_variance", "trained", "found"),
    [
        (lambda s: s, "sw", (0,)),
        (lambda s: s, "w", ()),
        (jax.lax.stop_gradient, "sw", ()),
        (jnp.zeros_like, "sw", ()),
    ],
)
def test_a_variance_is_learned_only_if_a_trained_parameter_moves_it(log_variance, trained, found):
    def loss(params, x):
        return marked(x @ params["w"], x[:, :2], log_variance(params["s"])).mean()

    model = Options(loss, allow_unused=True).plan(PARAMS, (X,)).model
    assert variances.learned(model, trained) == found


@pytest.mark.parametrize("unit", [1e-3, 1e2, 1e6])
def test_the_size_of_a_loss_is_its_chi_square_without_the_padding(unit):
    def loss(params, x, y, real):
        each = marked(x @ params["w"], y, params["s"])
        return jnp.where(real, each, 0).sum() / real.sum() + 100 * jnp.sum(params["w"] ** 2)

    real = np.arange(6)[:, None] < 4
    args = X, np.where(real, unit * X[:, :2], np.nan), real
    step = {"w": -PARAMS["w"], "s": -PARAMS["s"]}
    found = sizes(Options(loss).plan(PARAMS, args).model, (0,), step, None)
    now, at_zero = (np.sum((m - args[1])[:4] ** 2) * np.e / 8 for m in (X @ PARAMS["w"], 0))
    np.testing.assert_allclose(found.chi_square, max(now, found.unit), rtol=1e-5)
    np.testing.assert_allclose(found.compared, [now + 150, at_zero], rtol=1e-3)
    np.testing.assert_allclose(found.plain, 150, rtol=1e-5)


@pytest.mark.parametrize(
    ("deviation", "affine"),
    [
        (jnp.exp, True),
        (lambda s: 1e-6 + jnp.exp(s / 2), True),
        (lambda s: 1e-6 + jnp.exp(s), True),
        (lambda s: jnp.sqrt(jnp.exp(s)), True),
        (jax.nn.softplus, False),
        (lambda s: s, False),
        (lambda s: jnp.exp(jnp.tanh(s)), False),
    ],
)
def test_a_layer_is_an_output_layer_where_its_log_variance_is_affine(deviation, affine):
    def loss(w, x):
        mean, s = (x @ w).T
        return -norm.logpdf(x[:, 0], mean, deviation(s)).mean()

    roles = Roles.of(Options(loss).plan(PARAMS["w"], (X,)))
    assert roles.linear == roles.separate == ({"params"} if affine else set())
    assert not roles.rectified
