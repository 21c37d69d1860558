"""`kfac` scales down the weights of features in large units, and leaves trained layers alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from sklearn import datasets

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac import features
from tests.optim.problems import dense, mlp, new_layers, trainer

_rng = np.random.default_rng(0)
X = np.float32(_rng.normal(size=(300, 32, 4)))
Y = np.float32(np.tanh(X).sum(2, keepdims=True) / 2 + 0.1 * _rng.normal(size=(300, 32, 1)))
UNITS = np.float32([1e4, 1, 30, 0.5])


def layers(*sizes, seed=0):
    return new_layers(np.random.default_rng(seed), *sizes)


def network(p, x, y, hidden=jnp.tanh, last=lambda z: z):
    return ((last(mlp(p, x, hidden)) - y) ** 2).mean()


def recurrent(p, x, y):
    def step(h, x):
        z, new = jnp.split(dense(p[0], x) + h @ p[1][0], 2, 1)
        return h + jax.nn.sigmoid(z) * (jnp.tanh(new) - h), None

    h, _ = jax.lax.scan(step, jnp.zeros((len(x), 8)), x.reshape(-1, 2, 2).swapaxes(0, 1))
    return ((dense(p[2], h) + p[1][1].sum() - y) ** 2).mean()


def own_gru(p, x, y):
    return ((dense(p[1], jaxcurv.gru.apply(p[0], x.reshape(-1, 2, 2))[1][-1]) - y) ** 2).mean()


def probabilities(p, x, y):
    return network(p, x, (y + 2) / 4, jax.nn.relu, jax.nn.sigmoid)


def guarded(p, x, y):
    odds = jax.nn.softmax(dense(p[1], jax.nn.relu(dense(p[0], x))))
    labels = jax.nn.one_hot((y[:, 0] > 0) + 0, 10)
    return -(labels * jnp.log(odds + 1e-7)).sum(1).mean()


def test_the_first_steps_give_the_start_of_standardized_features():
    start, x, run = layers(4, 8, 1), X[:2] * UNITS, trainer(network)
    start[0] = np.sign(start[0][0]) / 2, start[0][1] + 0.25
    expected = start[0][0] / np.sqrt(np.mean(x[1] ** 2, 0)).clip(1)[:, None]
    # With an output layer of zeros, no gradient reaches the first.
    for head in start[1], jax.tree.map(np.zeros_like, start[1]):
        ((weight, bias), after), _ = run([start[0], head], x, Y[:2])
        np.testing.assert_allclose(weight, expected, rtol=0.07)
        np.testing.assert_array_equal(bias, start[0][1])
        np.testing.assert_array_equal(after[0], head[0])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (network, layers(4, 16, 16, 1)),
        (recurrent, [*layers(2, 16), *layers(8, 16, seed=1), *layers(8, 1)]),
        (own_gru, [jaxcurv.gru.init(jax.random.key(0), 2, 8), *layers(8, 1)]),
        (probabilities, layers(4, 16, 1)),
        (guarded, layers(4, 16, 10)),
    ],
)
def test_features_in_any_units_end_near_standardized_ones(loss, start):
    run, rng = trainer(loss), np.random.default_rng(1)
    units = [1, 100, 1e6, *np.tile(10 ** rng.uniform(0, 4, (5, 2)), 2)]
    usual, *others = (run(start, np.float32(x * X), Y)[1][-50:].mean() for x in units)
    assert max(others) < 3 * usual


def rectified(p, x, y):
    return network(p, x, y, jax.nn.relu)


@pytest.mark.slow
def test_a_large_feature_does_not_drown_the_others_in_a_relu_network():
    run, x, y = trainer(rectified), X[:150, :16], Y[:150, :16]
    for seed, head in itertools.product(range(3), (0, 1)):
        start = layers(4, 16, 16, 16, 1, seed=seed)
        start[-1] = head * start[-1][0], start[-1][1]
        usual, raw = (run(start, z, y)[1][-50:].mean() for z in (x, x * UNITS))
        assert raw < 3 * usual


@pytest.mark.slow
def test_a_pretrained_layer_on_raw_pixels_stays_under_a_new_output_layer():
    x, y = datasets.load_digits(return_X_y=True)
    x, y = np.float32(16 * x[:1280].reshape(40, 32, 64)), np.float32(y[:1280].reshape(40, 32, 1))
    start = layers(64, 32, 1)
    after, losses = trainer(rectified)(start, x, y)
    assert losses[-1] < losses[0] / 10
    assert np.linalg.norm(after[0][0]) > np.linalg.norm(start[0][0]) / 2


@pytest.mark.slow
def test_a_trained_network_keeps_its_weights_on_a_large_feature():
    start, x = layers(4, 8, 1), X[:8, :1] * UNITS
    y = np.maximum(x @ start[0][0], 0) @ start[1][0] * np.float32(1 + 0.1 * Y[:8, :1])
    for first in range(4):
        after, _ = trainer(rectified)(start, x[first : first + 4], y[first : first + 4])
        np.testing.assert_allclose(after[0][0][0], start[0][0][0], atol=0.1)


@pytest.mark.slow
def test_a_network_that_explains_less_than_half_of_its_targets_is_trained_too():
    start, x, run = layers(4, 8, 1), X[:40] * UNITS, trainer(rectified)
    signal = np.maximum(x @ start[0][0], 0) @ start[1][0]
    noise = np.random.default_rng(1).choice([-1.1, 1.1], signal.shape) * np.mean(signal**2) ** 0.5
    x, y = (np.float32(z).reshape(5, 256, -1) for z in (x, signal + noise))
    assert run(start, x, y)[1].max() < 1.1 * np.mean(noise**2)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [jnp.tanh, jax.nn.relu])
def test_one_corrupt_feature_costs_a_trained_network_little(hidden):
    start, x = layers(4, 8, 1), X[:30].copy()
    y = hidden(x @ start[0][0]) @ start[1][0] + 0.1 * Y[:30]
    x[0, 0, 0] = -9999
    _, losses = trainer(lambda *args: network(*args, hidden))(start, x, y)
    assert losses[1:].max() < 0.1 * np.var(y)


@pytest.mark.slow
def test_a_tanh_classifier_fits_raw_measurements():
    def loss(p, x, y):
        logits = dense(p[1], jnp.tanh(dense(p[0], x)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    x, y = datasets.load_wine(return_X_y=True)
    x, rows = np.float32(x), np.random.default_rng(0).integers(len(x), size=(300, 32))
    run = trainer(loss)
    for seed in range(3):
        assert loss(run(layers(13, 16, 3, seed=seed), x[rows], y[rows])[0], x, y) < 0.02


@pytest.mark.slow
def test_saturated_layers_stay_if_they_are_trained_or_the_features_are_standardized():
    start, run = layers(4, 8, 1), trainer(network)
    steep = [(30 * start[0][0], start[0][1]), start[1]]
    fitted = np.tanh(100 * X[:3] @ start[0][0]) @ start[1][0] + 0.2 * Y[:3]
    for params, x, y in (start, 100 * X[:3], fitted), (steep, X[:3], Y[:3]):
        after, _ = run(params, x, y)
        assert np.linalg.norm(after[0][0] - params[0][0]) < 0.1 * np.linalg.norm(params[0][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"trust_radius": 0.01}, {"learning_rate": 1e-3}, {"schedule": lambda n: 1.0 * (n > 5)}],
)
def test_a_given_bound_or_a_schedule_of_zero_holds(options):
    start = layers(4, 8, 1)
    after, _ = trainer(network, **options)(start, X[:2] * UNITS, Y[:2])
    assert np.linalg.norm(after[0][0] - start[0][0]) < 0.3 * np.linalg.norm(start[0][0])


@pytest.mark.slow
def test_weights_of_low_precision_are_not_rounded_to_zero():
    def loss(p, x, y):
        return network(jax.tree.map(jnp.float32, p), x, y)

    start = jax.tree.map(jnp.bfloat16, layers(4, 8, 1))
    after, _ = trainer(loss)(start, 1e4 * X[:4], Y[:4])
    shares = 1e4 * np.float32(after[0][0]) / np.float32(start[0][0])
    assert shares.min() > 0.5 and shares.max() < 4


@pytest.mark.cpu
@pytest.mark.slow
def test_replicas_and_a_mesh_scale_as_one_device_does():
    start, x, y = layers(4, 8, 1), X[:2] * UNITS, Y[:2]
    expected = trainer(network)(start, x, y)[0][0][0]
    halves = (np.stack(np.split(z, 2, 1)) for z in (x, y))
    run = trainer(network, axis_name="data")
    found = jax.pmap(lambda *x: run(start, *x), "data")(*halves)[0][0][0]
    np.testing.assert_allclose(found, [expected] * 2, rtol=2e-3)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x, y = jax.device_put((x, y), NamedSharding(mesh, PartitionSpec(None, "data")))
        found = trainer(network)(jax.tree.map(jnp.asarray, start), x, y)[0][0][0]
    np.testing.assert_allclose(found, expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("hidden", "last", "expected"),
    [
        (jnp.tanh, jnp.tanh, ["0/0"]),
        (lambda z: 1 / (1 + jnp.exp(-z)), lambda z: z, ["0/0", "1/0"]),
        (jax.nn.softmax, lambda z: z, ["0/0", "1/0"]),
        (jax.nn.relu, jax.nn.sigmoid, ["2/0"]),
        (jax.nn.silu, jnp.exp, ["2/0"]),
        (jax.nn.gelu, lambda z: z, []),
        (lambda z: jnp.tanh(z / 255), lambda z: z, []),
        (lambda z: jnp.tanh(jax.nn.standardize(z)), lambda z: z, []),
    ],
)
def test_only_a_layer_that_large_inputs_would_saturate_is_squashed(hidden, last, expected):
    options = Options(lambda *args: network(*args, hidden, last))
    found = features.layers(options.plan(layers(4, 8, 8, 1), (X[0], Y[0])), ())
    assert [x.name for x in found.squashed] == expected


@pytest.mark.parametrize("convert", [lambda x: x, jnp.float32])
def test_integers_are_features_too(convert):
    options = Options(lambda p, x, y: network(p, convert(x), y))
    found = features.layers(options.plan(layers(4, 8, 1), (np.uint8(abs(X[0])), Y[0])), {"1/0"})
    assert [x.name for x in (*found.reading, *found.squashed)] == ["0/0", "0/0"]


def test_a_model_of_tokens_has_no_features_to_be_unscaled():
    def loss(p, ids, features, y):
        x = jnp.concatenate([p["table"][ids], *features], 1)
        return network(p["layers"], x, y)

    for count in 0, 2:
        params = {"table": jnp.ones((5, 4 - count)), "layers": layers(4, 8, 1)}
        plan = Options(loss).plan(params, (np.arange(32) % 5, [X[0, :, :1]] * count, Y[0]))
        assert bool(features.layers(plan, ()).all) == bool(count)
