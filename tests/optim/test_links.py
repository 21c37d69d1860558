"""On its defaults, `kfac` fits a model whose outputs pass through a link, in any units."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.optim.problems import mlp, new_layers, trainer


def errors(link, batch, cases, hidden=(), each=lambda z, y: (z - y) ** 2):
    """The last losses over the noise's, for each `(features' unit, targets' unit, seed)`."""

    run = trainer(lambda params, x, y: each(link(mlp(params, x)), y).mean())

    def one(features, targets, seed):
        rng = np.random.default_rng(seed)
        x, noise = rng.normal(size=(1000, batch, 8)), 0.2 * rng.normal(size=(1000, batch, 2))
        mean = np.maximum(x @ rng.normal(size=(8, 2)) / 3 + 2, 0)
        y = targets * (mean + noise)
        _, losses = run(new_layers(rng, 8, *hidden, 2), np.float32(features * x), np.float32(y))
        return losses[-100:].mean() / each(targets * mean, y)[-100:].mean()

    return np.array([one(*case) for case in cases])


def test_a_linear_model_behind_a_relu_fits_features_and_targets_in_any_units():
    units = (1, 1), (10, 1), (1e3, 1), (1, 1e-2), (1, 1e4)
    assert errors(jax.nn.relu, 4, [(*x, seed) for x in units for seed in range(6)]).max() < 1.3


@pytest.mark.slow
@pytest.mark.parametrize("link", [jax.nn.softplus, jax.nn.elu])
def test_a_network_behind_a_rectifier_reaches_large_targets_one_example_at_a_time(link):
    assert errors(link, 1, [(1, 1e3, 0), (1, 1e6, 1)], (16, 16)).max() < 3


@pytest.mark.slow
def test_a_squared_hinge_ends_alike_on_features_in_any_units():
    def hinge(z, y):
        return jax.nn.relu(1 - jnp.sign(y - 2) * z) ** 2

    usual, *others = errors(lambda z: z, 32, [(x, 1, 0) for x in (1, 1e3, 1e6)], each=hinge)
    np.testing.assert_allclose(others, usual, rtol=0.2)


@pytest.mark.slow
def test_weights_behind_another_link_grow_as_far_as_the_targets_need():
    assert errors(lambda z: z + jnp.sin(z) / 10, 4, [(1, 1e1, 0), (1, 1e6, 0)]).max() < 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("each", "link"),
    [
        (
            lambda z, y: optax.softmax_cross_entropy(z, y == y.max(1, keepdims=True)),
            jax.nn.log_softmax,
        ),
        (lambda z, y: jnp.exp(z) - y.clip(0) * z + 3, lambda z: z.clip(-20, 20)),
    ],
)
def test_a_link_that_changes_no_optimum_changes_no_fit_on_unscaled_features(each, link):
    # Rounding alone can move one run's last losses by a third.
    cases = [(1e4, 1, seed) for seed in range(9)]
    plain, linked = (errors(f, 4, cases, (16, 16), each) for f in (lambda z: z, link))
    np.testing.assert_allclose(np.median(linked), np.median(plain), rtol=0.25)
