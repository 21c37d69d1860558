import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcurv
from jaxcurv.optim.kfac.chosen_rate import ENOUGH_ROWS
from jaxcurv.optim.kfac.inverses import invert
from tests.optim.problems import PARAMS, X, Y, flat, loss_fn, stepper, train
from tests.zoo import ZOO

W = np.array([[1.0, -2.0], [0.5, 3.0], [-1.0, 0.25]])
INPUTS = np.random.default_rng(1).normal(size=(5, 8, 3)) * [1, 3, 0.2]
PLAIN = {"mode": "exact", "momentum": 0.0, "trust_radius": math.inf}


def regression(w, x):
    """Its Hessian is `xᵀx / n ⊗ I`, which K-FAC has exactly."""
    return jaxcurv.losses.l2_loss(x @ w).sum(-1).mean()


def damped_inverse(a, damping):
    """Of `a ⊗ I` under factored damping."""
    pi = math.sqrt(np.trace(a) / len(a))
    return np.linalg.inv(a + pi * damping**0.5 * np.eye(len(a))) / (1 + damping**0.5 / pi)


def moments(x):
    return x.T @ x / len(x)


def updates_for(tx, grads, batches):
    def step(state, inputs):
        updates, state = tx.update(inputs[0], state, W, loss_args=inputs[1:])
        return state, (updates, state)

    return jax.jit(lambda: jax.lax.scan(step, tx.init(W), (grads, batches))[1])()


def test_unit_learning_rate_solves_linear_regression_in_one_step(x64):
    tx = jaxcurv.kfac(regression, (INPUTS[0],), learning_rate=1.0, damping=0.0, **PLAIN)
    w, state, _ = train(tx, 1, regression, W, (INPUTS[0],))
    np.testing.assert_allclose(w, 0, atol=1e-10)
    np.testing.assert_allclose(state.reduction_ratio, 1)


def test_factors_are_debiased_averages_that_refresh_on_their_periods(x64):
    tx = jaxcurv.scale_by_kfac(
        regression,
        (INPUTS[0],),
        mode="exact",
        damping=lambda count: 0.1 * (count + 1),
        decay=0.5,
        statistics_period=2,
        inverse_period=3,
    )
    updates, states = updates_for(tx, np.stack([W] * 5), INPUTS)
    first = damped_inverse(moments(INPUTS[0]), 0.1)
    later = damped_inverse((0.5 * moments(INPUTS[0]) + moments(INPUTS[2])) / 1.5, 0.4)
    np.testing.assert_allclose(updates, [x @ W for x in [first] * 3 + [later] * 2], rtol=1e-6)
    np.testing.assert_allclose(states.damping, [0.1, 0.1, 0.1, 0.4, 0.4], rtol=1e-6)


def test_chosen_damping_is_a_share_of_each_factors_mean_eigenvalue(x64):
    x = INPUTS[:1] / [1, 3, 0.2]
    tx = jaxcurv.scale_by_kfac(regression, (x[0],), mode="exact")
    updates, _ = updates_for(tx, W[None], x)
    a = moments(x[0])
    expected = np.linalg.solve(a + math.sqrt(3 / 8) * np.trace(a) / 3 * np.eye(3), W) / 1.25
    np.testing.assert_allclose(updates[0], expected, rtol=1e-9)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("damping", [None, 0.1])
def test_with_chosen_damping_each_use_of_a_weight_counts_by_its_curvature(x64, damping, replicas):
    def loss(w, x, z):
        return regression(w, x) + 1e-4 * regression(w, z)

    x, z = INPUTS[0], 100 * INPUTS[1, :4]
    tx = jaxcurv.scale_by_kfac(loss, (x, z), mode="exact", damping=damping, axis_name="i")

    def statistics(*args):
        return tx.update(W, tx.init(W), W, loss_args=args)[1].curvature.statistics

    found = jax.jit(jax.vmap(statistics, axis_name="i"))(
        *(v.reshape(replicas, -1, 3) for v in (x, z))
    )
    a, g, rows = (v[0, 0] for v in jax.tree.leaves(found))
    hessian = jax.hessian(loss)(W, x, z).reshape(6, 6)
    plain = np.kron(moments(np.r_[x, z]), (1 + 1e-4) * np.eye(2))
    np.testing.assert_allclose(np.kron(a / rows, g), plain if damping else hessian, rtol=1e-9)


def test_momentum_schedule_norm_constraint_and_decay_follow_their_formulas(x64):
    tx = jaxcurv.kfac(
        regression,
        (INPUTS[0],),
        learning_rate=lambda count: 0.25 * (count + 1),
        damping=0.125,
        norm_constraint=0.25,
        weight_decay=0.5,
        **PLAIN | {"momentum": 0.5},
    )
    grads = np.random.default_rng(2).normal(size=(3, *W.shape)) * 0.5
    updates, states = updates_for(tx, grads, INPUTS[[0, 0, 0]])
    total, scales = 0, []
    for t, g in enumerate(grads, 1):
        total = 0.5 * total + g
        u = (0.5 * total + g) * (1 - 0.5**t) / (1 - 0.5 ** (t + 1))
        direction, rate = damped_inverse(moments(INPUTS[0]), 0.125) @ u, 0.25 * t
        scales.append(min(1, math.sqrt(0.25 / (rate**2 * np.sum(u * direction)))))
        expected = -rate * (scales[-1] * direction + 0.5 * W)
        np.testing.assert_allclose(updates[t - 1], expected, rtol=1e-6)
    assert min(scales) < max(scales) == 1
    np.testing.assert_allclose(states.learning_rate, [0.25, 0.5, 0.75])


def first_update(params=PARAMS, **options):
    tx = jaxcurv.kfac(loss_fn, (X, Y), mode="empirical", damping=0.01, **options)

    def run(params):
        grads = jax.grad(loss_fn)(params, X, Y)
        return tx.update(grads, tx.init(params), params, loss_args=(X, Y))[0]

    return jax.jit(run)(params)


@functools.cache
def natural_gradient():
    out = jaxcurv.fisher_estimator(loss_fn, "empirical")(PARAMS, X, Y)
    return jax.jit(lambda out: out.factors.solve(out.grads, 0.01, factored=True))(out)


def test_a_fixed_learning_rate_keeps_the_direction_and_decays_the_masked_weights():
    mask = {"b": False, "scale": False, "u": False, "w": True}
    updates = first_update(learning_rate=10.0, weight_decay=0.01, mask=mask)
    step = flat(updates | {"w": updates["w"] + 0.1 * PARAMS["w"]})
    ratios = -step / flat(natural_gradient())
    np.testing.assert_allclose(ratios, np.median(ratios), rtol=2e-3)
    assert 0 < ratios[0] < 1


def test_each_block_stops_at_the_edge_of_its_trust_region():
    updates = first_update(trust_radius=1e-3)
    norms = [np.linalg.norm(flat(x)) for x in (updates["u"], [updates["w"], updates["b"]])]
    np.testing.assert_allclose(norms, 1e-3 * np.sqrt([3, 6]), rtol=1e-4)
    size = max(math.sqrt(6), np.linalg.norm(PARAMS["scale"]) / 4)
    np.testing.assert_allclose(np.linalg.norm(updates["scale"]), 1e-3 * size, rtol=1e-4)


@pytest.mark.slow
def test_inner_matrices_shrink_by_the_steps_squared_length_within_the_mask(x64):
    params = jax.tree.map(np.float64, PARAMS)
    plain = first_update(params, mask=False)
    length = np.linalg.norm(flat([plain["w"], plain["b"]])) / math.sqrt(6)
    noise = 1 - len(X) / ENOUGH_ROWS
    for names in ("w", "b"), ("w",):
        expected = plain | {k: plain[k] - noise * length**2 * params[k] for k in names}
        assert np.abs(flat(expected) - flat(plain)).max() > 1e-7
        mask = None if "b" in names else {k: k != "b" for k in params}
        halved = first_update(params, mask=mask, schedule=lambda t: 0.5 / (t + 1))
        np.testing.assert_allclose(flat(halved), flat(expected) / 2, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_a_schedule_beside_a_learning_rate_scales_it_and_the_decay():
    def run(**options):
        tx = jaxcurv.kfac(regression, (INPUTS[0],), weight_decay=0.5, **PLAIN | options)
        updates, states = updates_for(tx, np.tile(W, (5, 1, 1)), INPUTS)
        return updates, states.learning_rate

    rise = optax.linear_schedule(0.0, 1.0, 4)
    found, expected = (
        run(learning_rate=0.1, schedule=rise),
        run(learning_rate=lambda t: rise(t) / 10),
    )
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)


def test_ready_factors_give_the_factored_solve():
    out = jaxcurv.fisher_estimator(loss_fn, "empirical")(PARAMS, X, Y)
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, Y), damping=0.01)
    updates, _ = tx.update(out.grads, tx.init(PARAMS), factors=out.factors, value=1.0)
    chex.assert_trees_all_close(updates, natural_gradient(), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_defaults_train_every_model_of_the_zoo(name):
    loss, params, args = ZOO[name]()
    _, state, history = train(jaxcurv.kfac(loss, args), 40, loss, params, args)
    assert history[-1] < 0.25 * history[0]
    assert state.skipped == 0


def test_defaults_take_the_same_path_when_the_loss_is_scaled():
    def run(scale):
        def scaled(p, x, y, scale):
            return scale * loss_fn(p, x, y)

        tx = jaxcurv.kfac(scaled, (X, Y, scale), mode="exact")
        step, start = stepper(tx, scaled), (PARAMS, tx.init(PARAMS))
        return jax.lax.scan(lambda c, _: step(c, (X, Y, scale)), start, length=10)[0][0]

    small, plain, large = map(flat, map(jax.jit(run), (1e-3, 1.0, 1e3)))
    assert np.abs(plain - flat(PARAMS)).max() > 0.1
    np.testing.assert_allclose(small, plain, atol=1e-3)
    np.testing.assert_allclose(large, plain, atol=1e-3)


@pytest.mark.parametrize("schedule", [None, optax.warmup_cosine_decay_schedule(0, 1, 20, 900)])
def test_defaults_converge_on_an_ill_conditioned_problem_far_from_the_start(schedule):
    target = np.array([300.0, -0.01, 20.0], np.float32)
    x = (INPUTS.reshape(-1, 3) * [1, 1, 3]).astype(np.float32)

    def loss(w, x, y):
        return jaxcurv.losses.squared_error(x @ w, y).mean()

    args = x, x @ target
    tx = jaxcurv.kfac(loss, args, schedule=schedule)
    w, _, _ = train(tx, 600, loss, np.zeros(3, np.float32), args)
    np.testing.assert_allclose(w, target, atol=2e-3)


@pytest.mark.slow
def test_later_batches_may_differ_from_an_abstract_example():
    example = jax.ShapeDtypeStruct((2, 4), np.float32), jax.ShapeDtypeStruct((2,), np.int32)
    history = train(jaxcurv.kfac(loss_fn, example), 10)[2]
    assert history[-1] < history[0]


# A chosen rate adds 6 to orthogonalise the inner layer, two to bound the logits' change, and one
# to bound the rows of small inputs.
@pytest.mark.parametrize(("rate", "more"), [(0.1, 0), (None, 9)])
def test_steps_between_refreshes_cost_two_products_a_layer(rate, more):
    tx = jaxcurv.kfac(loss_fn, (X, Y), learning_rate=rate)
    jaxpr = jax.make_jaxpr(tx.update)(PARAMS, tx.init(PARAMS), PARAMS, loss_args=(X, Y))

    def unconditional(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            if eqn.primitive.name == "jit":
                yield from unconditional(eqn.params["jaxpr"])
            if eqn.primitive.name == "cond":
                yield from unconditional(eqn.params["branches"][0])

    names = list(unconditional(jaxpr))
    assert names.count("dot_general") == 4 + more
    assert not {"cholesky", "tanh"} & set(names)


compiled_invert = jax.jit(lambda x: invert(x, None))


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.integers(0, 2**16), st.floats(1e-3, 10))
def test_inverses_match_numpy(seed, shift):
    rng = np.random.default_rng(seed)
    rows = [rng.normal(size=(stack, n, 2)) for stack, n in [(2, 3), (1, 5), (3, 3)]]
    matrices = [x @ x.mT + shift * np.eye(x.shape[1]) for x in rows]
    with jax.enable_x64():
        for found, matrix in zip(compiled_invert(matrices), matrices, strict=True):
            np.testing.assert_allclose(found, np.linalg.inv(matrix), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"damping": -1e-3},
        {"damping": math.nan},
        {"damping": optax.constant_schedule(-1.0)},
        {"damping": "0.1"},
        {"statistics_period": 0},
        {"inverse_period": 2.5},
        {"decay": 1.0},
        {"decay": -0.1},
        {"momentum": 1.0},
        {"orthogonalize": "yes"},
        {"learning_rate": -0.1},
        {"learning_rate": jnp.ones(2)},
        {"schedule": -1.0},
        {"trust_radius": -1.0},
        {"norm_constraint": -1.0},
        {"weight_decay": -1.0},
        {"mode": "fisher"},
        {"num_samples": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named_when_the_optimizer_is_built(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        jaxcurv.kfac(loss_fn, (X, Y), **options)


def test_bad_calls_get_clear_errors():
    tx = jaxcurv.kfac(loss_fn, (X, Y))
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match="loss_args is missing"):
        tx.update(PARAMS, state, PARAMS)
    with pytest.raises(ValueError, match="params is missing"):
        tx.update(PARAMS, state, loss_args=(X, Y))
    with pytest.raises(TypeError, match=r"loss_args=\(batch,\)"):
        tx.update(PARAMS, state, PARAMS, loss_args=X)
    with pytest.raises(TypeError, match="factors is a dict"):
        tx.update(PARAMS, state, PARAMS, factors={})
    with pytest.raises(ValueError, match=r"grads does not match params:\s+u has shape"):
        tx.update(PARAMS | {"u": X}, state, PARAMS, loss_args=(X, Y))
    with pytest.raises(TypeError, match="example_args is a ndarray"):
        jaxcurv.kfac(loss_fn, X)
    with pytest.raises(ValueError, match="no marked loss"):
        jaxcurv.kfac(lambda p, x: p["w"].sum(), (X,)).init(PARAMS)
    with pytest.raises(ValueError, match="identity_loss has no distribution"):
        jaxcurv.kfac(lambda w, x: jaxcurv.identity_loss(x @ w, "sum"), (X,)).init(PARAMS["w"])
    with pytest.raises(ValueError, match="mask does not fit params"):
        jaxcurv.kfac(loss_fn, (X, Y), mask={"w": True}).init(PARAMS)
