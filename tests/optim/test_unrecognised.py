"""`kfac` trains a plain loss of no known kind, by the gradients of its per-example losses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax import lax

import jaxcurv
from tests.optim import tasks
from tests.optim.problems import flat, mlp, new_layers, on_two_devices, stepper, train, trainer

_rng = np.random.default_rng(0)
X = np.float32(_rng.normal(size=(400, 64, 4)))
MEAN = np.float32(np.tanh(X) @ _rng.normal(size=(4, 1)))
Y = np.float32(MEAN + 0.2 * _rng.normal(size=MEAN.shape))
NETWORK, LINEAR = (new_layers(np.random.default_rng(1), 4, *x) for x in ((16, 1), (1,)))


def errors(p, x, y):
    return abs(mlp(p, x) - y)


def absolute(p, x, y):
    return errors(p, x, y).mean()


def first_factors(loss, *args, params=LINEAR):
    tx = jaxcurv.kfac(loss, args)
    found = jax.jit(stepper(tx, loss))((params, tx.init(params)), args)[0][1]
    return found.curvature.statistics


def masked(p, x, y):
    keep = x[:, :1] > 0
    return jnp.sum(errors(p, x, y) * keep) / keep.sum()


def padded(p, x, y):
    x, y = (jnp.pad(z, [(0, 7), (0, 0)]) for z in (x, y))
    return errors(p, x, y).mean(where=(jnp.arange(len(x)) < len(x) - 7)[:, None])


def by_carry(p, x, y):
    def add(total, batch):
        return total + errors(p, *batch).sum(), None

    return lax.scan(add, 0.0, (x.reshape(2, -1, 4), y.reshape(2, -1, 1)))[0] / len(x)


SPELLINGS = {
    "mean": absolute,
    "negated": lambda p, x, y: -jnp.mean(-jnp.log(jnp.exp(errors(p, x, y)))),
    "log-likelihood": lambda p, x, y: -jax.scipy.stats.laplace.logpdf(y, mlp(p, x)).mean(),
    "flat": lambda p, x, y: errors(p, x, y).ravel().mean(),
    "by output": lambda p, x, y: jnp.stack([*errors(p, x, y).mean(0), 0.0]).sum(),
    "product": lambda p, x, y: errors(p, x, y)[:, 0] @ jnp.ones(len(x)) / len(x),
    "padded": padded,
    "vmap": lambda p, x, y: jax.vmap(lambda x, y: absolute(p, x[None], y))(x, y).mean(),
    "map": lambda p, x, y: lax.map(lambda b: absolute(p, b[0][None], b[1]), (x, y)).mean(),
    "carry": by_carry,
    "remat": jax.checkpoint(absolute),
    "cond": lambda p, x, y: lax.cond(x[0, 0] < 9, absolute, absolute, p, x, y),
    "closed over": lambda p, x, y: absolute(p, X[0], Y[0]),
    "with decay": lambda p, x, y: absolute(p, x, y) + jnp.sum(p[0][0] ** 2),
}


def assert_factors(found, x, y):
    """`A ⊗ G` is the mean of `∂ℓ ∂ℓᵀ`, over twice the losses' mean absolute deviation."""
    inputs, each = np.c_[x, np.ones(len(x))], abs(x @ LINEAR[0][0] - y)
    expected = inputs.T @ inputs / len(x) / (2 * abs(each - each.mean()).mean())
    np.testing.assert_allclose(found["a"][0] * found["g"][0] / found["rows"], expected, atol=1e-4)


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_an_absolute_error_has_the_same_factors(name):
    assert_factors(first_factors(SPELLINGS[name], X[0], Y[0])["0/0"], X[0], Y[0])


@pytest.mark.slow
def test_masked_examples_play_no_part():
    keep = X[0, :, 0] > 0
    assert_factors(first_factors(masked, X[0], Y[0])["0/0"], X[0, keep], Y[0, keep])


def pooled(p, x):
    """Each set is the mean of its 4 members."""
    return jax.ops.segment_sum(mlp(p, x), jnp.arange(len(x)) // 4 % 16, 16) / 4


@pytest.mark.slow
@pytest.mark.parametrize("head", [False, True])
def test_sets_of_a_fixed_number_are_the_examples_and_not_their_members(head):
    def each(p, x, y):
        z = pooled(p[:1], x)
        return abs((mlp(p[1:], z) if head else z) - y)

    params, args = NETWORK if head else LINEAR, (X[:5], Y[:5, :16])
    twin = trainer(lambda *x: jaxcurv.identity_loss(each(*x)).mean(), mode="empirical")
    found = trainer(lambda *x: each(*x).mean())(params, *args)[0]
    np.testing.assert_allclose(flat(found), flat(twin(params, *args)[0]), atol=1e-4)


@pytest.mark.slow
def test_points_that_the_loss_makes_itself_are_examples_too():
    def loss(p):
        x = jnp.linspace(-1, 1, 256).reshape(64, 4)
        return absolute(p, x, jnp.sin(3 * x[:, :1]))

    x = np.linspace(-1, 1, 256).reshape(64, 4)
    assert_factors(first_factors(loss)["0/0"], x, np.sin(3 * x[:, :1]))


@pytest.mark.slow
def test_a_critics_last_bias_has_a_block_beside_a_gradient_penalty():
    def loss(p, x, y):
        slopes = jax.grad(lambda x: mlp(p, x).sum())(x)
        return mlp(p, x).mean() - mlp(p, x + y).mean() + jnp.mean(slopes**2)

    assert "none" not in [x["block"] for x in jaxcurv.describe(loss, NETWORK, X[0], Y[0]).rows]


@pytest.mark.slow
def test_the_steps_are_those_of_the_marked_twin():
    twin = trainer(lambda *x: jaxcurv.identity_loss(errors(*x)).mean(), mode="empirical")
    found, expected = (run(NETWORK, X[:10], Y[:10])[0] for run in (trainer(absolute), twin))
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_a_quantile_regression_covers_its_share_of_the_targets(unit):
    def pinball(p, x, y):
        r = y - mlp(p, x)
        return jnp.maximum(0.9 * r, -0.1 * r).mean()

    def falling(count):
        return 1 - count / len(X)

    @jax.jit
    def adam(rate):
        tx = optax.with_extra_args_support(optax.adam(lambda n: rate * falling(n)))
        return lax.scan(stepper(tx, pinball), (NETWORK, tx.init(NETWORK)), (X, unit * Y))[1]

    params, losses = trainer(pinball, schedule=falling)(NETWORK, X, unit * Y)
    margin = (mlp(params, X.reshape(-1, 4)) / unit - MEAN.reshape(-1, 1)) / 0.2
    assert scipy.stats.norm.cdf(margin).mean() == pytest.approx(0.9, abs=0.02)
    assert losses[-50:].mean() < min(adam(rate)[-50:].mean() for rate in tasks.RATES)


def test_a_students_t_is_fitted_as_scipy_fits_it():
    def loss(p, y):
        return -jax.scipy.stats.t.logpdf(y, jnp.exp(p["df"]), p["loc"], jnp.exp(p["scale"])).mean()

    y = np.float32(3 + 2 * np.random.default_rng(0).standard_t(4, 2000))
    start = dict.fromkeys(["df", "loc", "scale"], jnp.zeros(()))
    tx = jaxcurv.kfac(loss, (y,), schedule=lambda n: 1 - n / 300)
    p = train(tx, 300, loss, start, (y,))[0]
    found = np.exp(p["df"]), p["loc"], np.exp(p["scale"])
    np.testing.assert_allclose(found, scipy.stats.t.fit(y), rtol=0.01)


@pytest.mark.slow
def test_losses_that_cancel_take_steps_of_the_usual_length():
    def ratios(p, x, y):
        """As a policy's probability ratios, they are 1 wherever the step starts."""
        each = errors(p, x, y)
        return jnp.exp(each - lax.stop_gradient(each)).mean() - 1 + 1e-6

    fits = (trainer(loss)(NETWORK, X, Y)[0] for loss in (ratios, absolute))
    found, usual = (absolute(p, X[0], MEAN[0]) for p in fits)
    assert found < 1.5 * usual


@pytest.mark.slow
def test_a_hinge_is_fitted_nearly_as_soon_from_zeros_where_all_its_losses_are_equal():
    def hinge(p, x, y):
        return optax.hinge_loss(mlp(p, x), jnp.sign(y)).mean()

    x, y = (z.reshape(-1, 512, z.shape[2]) for z in (X, Y))
    starts = [NETWORK[0], jax.tree.map(np.zeros_like, NETWORK[1])], NETWORK
    run = trainer(hinge)
    blank, usual = (
        run(p, *(np.tile(z, (3, 1, 1)) for z in (x, y)))[1][-50:].mean() for p in starts
    )
    assert blank < 1.25 * usual


SUMS = {
    "of means": lambda own, squares: own.mean() + squares.mean(),
    "by example": lambda own, squares: (own + squares).mean(),
    "nested": lambda own, squares: ((2 * squares + own) + own).mean() / 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUMS)
def test_a_recognised_term_keeps_its_curvature_beside_one_that_is_not(name):
    def two_heads(p, x, y):
        return SUMS[name](errors(p["one"], x, y), optax.l2_loss(mlp(p["other"], x), y))

    params, args = {"one": LINEAR, "other": LINEAR}, (X[0], Y[0])
    found = first_factors(two_heads, *args, params=params)
    assert_factors(found["one/0/0"], *args)
    np.testing.assert_allclose(found["other/0/0"]["g"], 1, rtol=1e-5)


@pytest.mark.slow
def test_a_learned_weight_of_each_examples_loss_is_fitted():
    def each(p, x, y):
        return jnp.mean((mlp(p["net"], x) - y) ** 2 * jnp.exp(-p["s"]) + p["s"])

    params = {"net": NETWORK, "s": jnp.zeros(())}
    assert jnp.exp(trainer(each)(params, X, Y)[0]["s"] / 2) == pytest.approx(0.2, rel=0.1)


def test_what_cannot_be_served_is_still_refused():
    args, both = (X[0], Y[0]), {"one": LINEAR, "other": LINEAR}
    with pytest.raises(ValueError, match="ends in `abs`"):
        jaxcurv.kfac(absolute, args, mode="exact_GGN").init(LINEAR)
    with pytest.raises(ValueError, match="ends in `abs`"):
        jaxcurv.kfac(lambda p: abs(p[0][0]).sum(), ()).init(LINEAR)
    with pytest.raises(ValueError, match="kfac trains such a loss as it is"):
        jaxcurv.scale_by_kfac(absolute, args).init(LINEAR)
    with pytest.raises(ValueError, match=r"other/0/1\nRemove them"):
        jaxcurv.kfac(lambda p, *x: absolute(p["one"], *x), args).init(both)

    def chosen(p, x, y):
        return absolute(p["one"], x, y) + jaxcurv.losses.l2_loss(mlp(p["other"], x), y).mean()

    with pytest.raises(ValueError, match="Mark every term"):
        jaxcurv.kfac(chosen, args).init(both)


def test_describe_shows_kfacs_blocks_and_says_that_they_are_only_for_it():
    table = jaxcurv.describe(absolute, NETWORK, X[0], Y[0], verify=True)
    assert [row["factors"] for row in table.rows] == ["5×5 ⊗ 16×16", "", "17×17 ⊗ 1×1", ""]
    assert [x["curvature"].startswith("only kfac") for x in table.terms] == [True]


@pytest.mark.slow
def test_describe_tells_a_term_with_a_stand_in_from_one_with_none():
    def loss(p, x, y):
        shared = mlp(p["other"], x) - y
        return absolute(p["one"], x, y) + jnp.mean(shared**2) + jnp.cosh(shared).mean()

    terms = jaxcurv.describe(loss, {"one": LINEAR, "other": LINEAR}, X[0], Y[0]).terms
    found = {x["term"]: x["curvature"].split()[0] for x in terms}
    assert found == {"`abs`": "only", "squared_error": "yes", "`cosh`": "no:"}


@pytest.mark.slow
def test_a_state_goes_on_with_batches_of_other_lengths():
    tx = jaxcurv.kfac(absolute, (X[0], Y[0]))
    carry, step = (NETWORK, tx.init(NETWORK)), jax.jit(stepper(tx, absolute))
    for i, (x, y) in enumerate(zip(X, Y, strict=True)):
        rows = 1 if i % 10 == 5 else 64
        carry, _ = step(carry, (x[:rows], y[:rows]))
    assert abs(mlp(carry[0], X[0]) - MEAN[0]).mean() < 0.1


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_several_devices_take_the_steps_of_one(how):
    x, y = X[:10], Y[:10]
    expected = trainer(absolute)(NETWORK, x, y)[0]
    found = on_two_devices(how, absolute, NETWORK, x, y)
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", tasks.OTHERS)
def test_generated_tasks_neither_blow_up_nor_end_high(name):
    for seed in range(10):
        found = tasks.check(seed, tasks.Shape((name,), jax.nn.relu, 32))
        assert not found["blows up"] and not found["ends high"], seed
