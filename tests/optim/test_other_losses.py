"""On its defaults, `kfac` fits losses that are not recognised: marked, or beside one that is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv.optim.kfac.roles import Roles
from tests.optim.problems import mlp, new_layers, trainer

_rng = np.random.default_rng(0)
X = np.float32(_rng.normal(size=(600, 32, 8)))
MEAN = np.float32(np.tanh(X) @ _rng.normal(size=(8, 2)) / 3)
Y = np.float32(MEAN + 0.2 * _rng.normal(size=MEAN.shape))
LEAST = abs(Y - MEAN)[-100:].mean()


def start(*sizes):
    return new_layers(np.random.default_rng(1), 8, *sizes)


def marked(each):
    return lambda p, x, y: jaxcurv.identity_loss(each(mlp(p, x), y)).mean()


def absolute(z, y):
    return abs(z - y).mean(1)


def student(z, y):
    return -jax.scipy.stats.t.logpdf(y, 4.0, z[:, :2], jnp.exp(z[:, 2:])).mean(1)


def contrastive(z, y):
    z, y = (x * jax.lax.rsqrt(jnp.sum(x**2, 1, keepdims=True) + 1e-12) for x in (z, y))
    return optax.softmax_cross_entropy_with_integer_labels(100 * z @ y.T, jnp.arange(len(z)))


@pytest.mark.parametrize(
    ("each", "outputs", "linear"),
    [
        (absolute, 2, True),
        (lambda z, y: jnp.maximum(0.1 * (y - z), 0.9 * (z - y)), 2, True),
        (lambda z, y: jnp.linalg.norm(z - y, axis=1), 2, True),
        (lambda z, y: abs(jax.nn.sigmoid(z) - y), 2, False),
        (student, 4, False),
        (contrastive, 2, False),
    ],
)
def test_the_last_layer_is_an_output_layer_if_the_loss_has_no_unit(each, outputs, linear):
    roles = Roles.of(Options(marked(each), "empirical").plan(start(8, outputs), (X[0], Y[0])))
    assert roles.last == {"1/0", "1/1"} and roles.linear == (roles.last if linear else set())


def test_absolute_errors_are_fitted_in_any_units():
    run = trainer(marked(absolute), mode="empirical")
    for features, targets in (1, 1), (1, 1e-6), (1, 1e6), (1e4, 1):
        _, losses = run(start(16, 16, 2), features * X, targets * Y)
        assert losses[-100:].mean() < 1.3 * targets * LEAST


@pytest.mark.slow
def test_a_likelihood_that_overflows_on_large_features_is_fitted():
    run = trainer(marked(student), mode="empirical")
    usual, *others = (run(start(16, 16, 4), x * X, Y)[1][-100:].mean() for x in (1, 1e2, 1e4))
    assert all(x < usual + 0.15 for x in others)


@pytest.mark.slow
def test_a_layer_whose_outputs_are_normalised_is_not_scaled_down():
    params = start(16, 2)
    after, losses = trainer(marked(contrastive), mode="empirical")(params, X[:20], Y[:20])
    assert losses[0] > 10 * np.log(32)
    assert np.linalg.norm(after[-1][0]) > np.linalg.norm(params[-1][0]) / 2


def regularised(p, x, y, weight):
    z = mlp(p, x)
    return abs(z - y).mean() + weight * jnp.mean(z**2)


def test_a_slight_recognised_term_does_not_set_the_steps_length():
    run = trainer(regularised)
    for weight in 1e-3, 1e-8:
        _, losses = run(start(32, 2), X, Y, np.full(len(X), weight, "f"))
        assert losses[-100:].mean() < 1.2 * LEAST


@pytest.mark.cpu
@pytest.mark.slow
def test_replicas_and_a_mesh_make_up_for_missing_curvature_as_one_device_does():
    def loss(p, x, y):
        return regularised(p, x, y, 1e-6)

    def first_layer(x, y, axis_name=None):
        params = jax.tree.map(jnp.asarray, start(8, 2))
        tx = jaxcurv.kfac(loss, (x, y), axis_name=axis_name)

        def step(carry, _):
            grads = jax.grad(loss)(carry[0], x, y)
            grads = jax.lax.pmean(grads, axis_name) if axis_name else grads
            updates, state = tx.update(grads, carry[1], carry[0], loss_args=(x, y))
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params)), length=6)[0][0][0][0]

    expected = jax.jit(first_layer)(X[0], Y[0])
    halves = (np.stack(np.split(z[0], 2)) for z in (X, Y))
    found = jax.pmap(lambda *x: first_layer(*x, "data"), "data")(*halves)
    np.testing.assert_allclose(found, [expected] * 2, atol=2e-3)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        batch = jax.device_put((X[0], Y[0]), NamedSharding(mesh, PartitionSpec("data")))
        np.testing.assert_allclose(jax.jit(first_layer)(*batch), expected, atol=2e-3)


@pytest.mark.slow
def test_an_unrecognised_term_of_no_weight_changes_no_step():
    def loss(p, x, y, extra=lambda z: 0):
        z = mlp(p, x)
        return jnp.mean((z - y) ** 2) + extra(z)

    plain = trainer(loss)(start(2), X[:40], Y[:40] + 5)[1]
    run = trainer(lambda *args: loss(*args, lambda z: 0.0 * abs(z).mean()))
    np.testing.assert_allclose(run(start(2), X[:40], Y[:40] + 5)[1], plain, rtol=1e-3)


def test_a_parameter_that_only_another_term_reads_is_not_to_be_removed():
    def loss(p, x, y, other):
        return jnp.mean((x @ p["w"] - y) ** 2) + other(p["v"], x)

    params = {"w": jnp.ones((8, 2)), "v": jnp.ones(8)}
    cases = {"Mark every term": lambda v, x: abs(x @ v).mean(), "Remove": lambda v, x: v @ v}
    for remedy, other in cases.items():
        with pytest.raises(ValueError, match=rf"  v\n.*{remedy}"):
            jaxcurv.scale_by_kfac(loss, (X[0], Y[0], other)).init(params)
