"""On its defaults, `kfac` learns from features as they come."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets

import jaxcurv
from jaxcurv.optim.kfac import roles
from tests.optim import tasks
from tests.optim.problems import new_layers, stepper

STEPS, BATCH = 500, 32


def loss_fn(p, x, y):
    for w, b in p[:-1]:
        x = jax.nn.relu(x @ w + b[None])
    logits = x @ p[-1][0] + p[-1][1][None]
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def train(load, hidden, scales):
    """The first and the last loss for each scale of the features, each from a start of its own."""
    x, y = load(return_X_y=True)
    x, y, sizes = np.float32(x), jnp.asarray(y), [x.shape[1], *hidden, y.max() + 1]
    fall = optax.linear_schedule(1.0, 0.0, STEPS)
    tx = jaxcurv.kfac(loss_fn, (x[:BATCH], y[:BATCH]), schedule=fall)

    @jax.jit
    def run(start, x, rows):
        carry = start, tx.init(start)
        (params, _), _ = jax.lax.scan(stepper(tx, loss_fn), carry, (x[rows], y[rows]))
        return loss_fn(start, x, y), loss_fn(params, x, y)

    rng, found = np.random.default_rng(0), []
    for scale in scales:
        start = new_layers(rng, *sizes)
        found.append(run(start, x * scale, rng.integers(len(x), size=(STEPS, BATCH))))
    return np.transpose(found)


@pytest.mark.slow
def test_features_of_very_different_sizes_are_fitted():
    # Their standard deviations run from 0.003 to 569. Guessing by the classes' shares gives 0.66.
    _, last = train(datasets.load_breast_cancer, [32], [0.001, 0.03, 1])
    assert last.max() < 0.1


def test_a_softmax_that_starts_saturated_does_not_stall():
    first, last = train(datasets.load_wine, [], [1] * 8)
    assert first.min() > 30
    assert (last < 0.03 * first).all()
    assert np.median(last) < np.log(3) / 2


def losses_on(each, params, x, y, **options):
    """Each batch's mean loss, before its step."""

    def linear(p, x, y):
        return each(x @ p["w"] + p["b"], y).mean()

    tx = jaxcurv.kfac(linear, (x[0], y[0]), **options)
    return np.array(jax.lax.scan(stepper(tx, linear), (params, tx.init(params)), (x, y))[1])


@pytest.mark.slow
@pytest.mark.parametrize("change", ["an input wakes", "the targets grow"])
def test_a_regression_ends_at_its_noise_when(change):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(2000, 32, 8))
    y = x[..., :3].sum(-1) + 0.1 * rng.normal(size=(2000, 32))
    if change == "an input wakes":
        x[..., 7] = (rng.random((2000, 32)) < 1e-3) + 1e-4 * x[..., 7]
    else:
        y[:1000] *= 1e-3
    found = losses_on(optax.l2_loss, {"w": jnp.zeros(8), "b": jnp.zeros(())}, x, y)
    assert found.max() < 5 and found[-500:].mean() < 1.2 * 0.1**2 / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        tasks.Shape(("poisson",), None, 32),
        tasks.Shape(("squares",), None, 200),
        tasks.Shape(("squares",), jax.nn.relu, 200),
    ],
)
def test_noise_does_not_grow_the_weights_of_an_input_before_it_wakes_for_good(shape):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(tasks.STEPS, shape.batch, 8))
        x[:600, :, -1] *= 1e-5
        y = tasks.labels(shape.losses[0], x @ rng.normal(size=(8, 3)) / 2, rng, 1.0)
        params = new_layers(rng, 8, *[16, 16] * bool(shape.hidden), 3)
        arrays = jax.tree.map(np.float32, (params, x, [y], [1], 0, 1))
        found = tasks.losses(shape, "scheduled", 0.0, *arrays)
        assert found[600:].max() < 3 * found[0]


@pytest.mark.slow_after(0)
@pytest.mark.parametrize("marked", [False, True])
def test_counts_in_the_thousands_never_raise_a_poisson_loss(marked):
    def deviance(z, y):
        return jnp.exp(z) - y * z + jax.scipy.special.xlogy(y, y) - y

    def draw(key, z):
        return jax.random.poisson(key, jnp.exp(z)).astype(z.dtype)

    rng = np.random.default_rng(1)
    x = rng.normal(size=(1000, 32, 8))
    each = jaxcurv.losses.convex(deviance, sampler=draw) if marked else deviance
    counts = 1.0 * rng.poisson(np.exp(8 + 0.5 * x[..., 0]))
    found = losses_on(each, {"w": jnp.zeros(8), "b": jnp.zeros(())}, x, counts)
    assert found.max() < 2 * found[0] and found[-200:].mean() < 0.6


def test_a_gradient_whose_square_overflows_is_followed():
    x, y = np.tile(np.float32([[25, 0], [0, 25], [25, 25]]), (30, 1, 1)), np.ones((30, 3))
    start = {"w": jnp.ones(2), "b": jnp.zeros(())}
    # With a given bound, the weights are not just scaled down.
    found = losses_on(lambda z, y: jnp.exp(z) - y * z, start, x, y, norm_constraint=np.inf)
    assert found[0] > 1e21 and found[-1] < found[0] / 10


@pytest.mark.slow
def test_a_cross_entropy_of_no_weight_changes_no_step():
    def mixed(z, y):
        return jaxcurv.losses.l2_loss(z, y) + 0.0 * jaxcurv.losses.sigmoid_binary_cross_entropy(
            z, y > 0
        )

    def both(z, y):
        return jaxcurv.losses.l2_loss(z, y) + 0.0 * jaxcurv.losses.l2_loss(z, -y)

    x = np.random.default_rng(0).normal(size=(40, 32, 8))
    problem = {"w": jnp.zeros(8), "b": jnp.zeros(())}, x, 30 * x.sum(-1)
    found = [losses_on(each, *problem) for each in (mixed, both)]
    np.testing.assert_allclose(*found, rtol=1e-2)


@pytest.mark.slow
def test_a_pixel_that_is_nearly_always_constant_keeps_small_weights():
    x, y = datasets.load_digits(return_X_y=True)
    x, rng = np.float32((x - x.mean(0)) / (x.std(0) + 0.5)), np.random.default_rng(5)
    shapes = (64, 24), (24, 24), (24, 10)
    start = [(np.float32(rng.normal(0, s[0] ** -0.5, s)), np.zeros(s[1], "f")) for s in shapes]
    rows = rng.integers(1300, size=(400, 64))
    tx = jaxcurv.kfac(loss_fn, (x[:64], y[:64]), schedule=1.0)
    (params, _), found = jax.lax.scan(
        stepper(tx, loss_fn), (start, tx.init(start)), (x[rows], y[rows])
    )
    assert found[-50:].mean() < 0.05 and optax.tree.norm(params) < 50


@pytest.mark.slow
def test_targets_in_other_units_take_the_same_path():
    x = np.random.default_rng(0).normal(size=(60, 32, 8))
    start, units = {"w": jnp.zeros(8), "b": jnp.zeros(())}, (1e3, 1e6)
    found = [losses_on(optax.l2_loss, start, x, k * x.sum(-1)) / k**2 for k in units]
    assert found[0][-1] < 1e-2 * found[0][0]
    np.testing.assert_allclose(*found, atol=0.05 * found[0][0])


@pytest.mark.parametrize(
    ("change", "taken"), [("none", False), ("wakes", True), ("outlier", False)]
)
def test_a_batch_enters_the_factors_out_of_turn_only_if_a_quiet_input_wakes(change, taken):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 32, 4)) * [1, 1, 1, 1e-4], rng.normal(size=(60, 32))
    x[-1, 0, 3] += change == "wakes"
    x[-1] *= 1e3 if change == "outlier" else 1

    def loss(w, x, y):
        return optax.l2_loss(x @ w, y).mean()

    tx, w = jaxcurv.kfac(loss, (x[0], y[0])), jnp.zeros(4)

    def step(carry, batch):
        carry, _ = stepper(tx, loss)(carry, batch)
        return carry, carry[1].curvature.weight

    weights = jax.lax.scan(step, (w, tx.init(w)), (x, y))[1]
    assert (weights[-1] > weights[-2]) == taken


@pytest.mark.slow_after(0)
@pytest.mark.parametrize("seed", [818, 1008, 1188, 1428])
def test_rare_inputs_in_batches_of_one_do_not_blow_up(seed):
    outcome = tasks.check(seed, tasks.Shape(("squares",), None, 1))
    assert not outcome["blows up"] and not outcome["starts high"]


@pytest.mark.slow_after(0)
@pytest.mark.parametrize("seed", [110714, 110822])
def test_a_quiet_input_among_inputs_in_large_units_does_not_blow_up_when_it_wakes(seed):
    assert not any(tasks.check(seed).values())


@pytest.mark.slow
@pytest.mark.parametrize("shape", [tasks.Shape(("squares",), None, 32), *tasks.SHAPES[::17]])
def test_generated_tasks_never_blow_up(shape):
    outcomes = [tasks.check(seed, shape) for seed in range(20)]
    assert not any(x["blows up"] for x in outcomes)
    assert sum(x["ends high"] for x in outcomes) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_batches_of_one_fit_features_in_units_tenfold_apart(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3000, 1, 8))
    y = x[..., :4].sum(-1) + 0.1 * rng.normal(size=(3000, 1))
    start = {"w": jnp.zeros(8), "b": jnp.zeros(())}
    found = losses_on(optax.l2_loss, start, x * np.float32([10, 1] * 4), y)
    assert found[-500:].mean() < 2 * 0.1**2 / 2


def test_the_loss_is_measured_while_hubers_has_no_curvature():
    def loss(w, x, y):
        return optax.huber_loss(x @ w, y).mean()

    x, w = np.random.default_rng(0).normal(size=(60, 32, 8)), jnp.zeros(8)
    y = x[..., 0] + 1e4 * (np.arange(60) >= 10)[:, None]
    tx = jaxcurv.kfac(loss, (x[0], y[0]))
    (_, state), _ = jax.lax.scan(stepper(tx, loss), (w, tx.init(w)), (x, y))
    np.testing.assert_allclose(state.feedback.recent_loss, 1e4, rtol=0.01)
    assert state.curvature.statistics_due > 60


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("batch", [4, 1, 32])
def test_a_smooth_robust_loss_is_fitted_from_far_outside_its_bend(batch):
    def pseudo_huber(z, y):
        return jnp.sqrt(1 + (z - y) ** 2) - 1

    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, batch, 8))
    y = 1e3 * (x[..., :3].sum(-1) + 0.1 * rng.normal(size=x.shape[:2]))
    each, start = jaxcurv.losses.convex(pseudo_huber), {"w": jnp.zeros(8), "b": jnp.zeros(())}
    found = losses_on(each, start, x, y, mode="curvature_prop_GGN")
    assert found.max() < 2 * abs(y).mean(1).max()
    # The noise alone gives 80.
    assert found[-200:].mean() < 160


def test_a_measured_step_that_ruins_its_batch_is_shortened_until_it_does_not():
    def loss(w, x, y):
        # The gradient and the curvature know nothing of this cliff.
        return optax.l2_loss(x @ w, y).mean() + jnp.where(w[0] > 0.004, 1e3, 0)

    x, w = np.random.default_rng(0).normal(size=(4, 32, 2)), jnp.zeros(2)
    tx = jaxcurv.kfac(loss, (x[0], x[0, :, 0]))
    (w, state), found = jax.lax.scan(stepper(tx, loss), (w, tx.init(w)), (x, x[..., 0]))
    assert found.max() < 1 and 0 < w[0] <= 0.004
    assert state.count == 4 and state.skipped == 0


@pytest.mark.parametrize(("batch", "favoured"), [(1, True), (32, False)])
def test_a_small_batchs_bias_takes_counts_far_above_the_predicted_rate(
    batch, favoured, monkeypatch
):
    """The features tell nothing of the counts. A whole batch has too little noise to matter."""
    monkeypatch.setattr(roles, "_exponents", lambda _: ())  # A search would move the bias first.

    def loss(p, x, y):
        z = x @ p["w"] + p["b"]
        return jnp.mean(jnp.exp(z) - y * z + jax.scipy.special.xlogy(y, y) - y)

    rng, start = np.random.default_rng(0), {"w": jnp.zeros(8), "b": jnp.zeros(())}
    x, y = abs(rng.normal(size=(15, batch, 8))), 1.0 * rng.poisson(1e3, (15, batch))
    tx = jaxcurv.kfac(loss, (x[0], y[0]))
    (end, _), _ = jax.lax.scan(stepper(tx, loss), (start, tx.init(start)), (x, y))
    assert end["b"] > 0.1 and (abs(end["w"]).sum() < end["b"] / 10) == favoured


@pytest.mark.slow
def test_a_log_rate_survives_its_first_step_by_much_newer_factors():
    assert not any(tasks.check(11009, tasks.Shape(("poisson",), jax.nn.relu, 256)).values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "batch", "seeds"),
    [
        (jax.nn.relu, 1, (300774, 300956, 301203, 302136)),
        (jax.nn.relu, 4, (26, 336, 896, 302851, 304653)),
        (None, 1, (1140, 1392)),
    ],
)
def test_a_log_rate_does_not_blow_up_in_small_batches(hidden, batch, seeds):
    for seed in seeds:
        assert not tasks.check(seed, tasks.Shape(("poisson",), hidden, batch))["blows up"]
