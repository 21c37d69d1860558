import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxcurv
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.optim.problems import PARAMS, X, Y, flat, loss_fn, stepper, train
from tests.optional import import_nnx

FIXED = {"mode": "empirical", "learning_rate": 0.02, "damping": 0.01}
HEAD = {"b": False, "scale": False, "u": True, "w": False}


@pytest.fixture(scope="module")
def plain():
    return train(jaxcurv.kfac(loss_fn, (X, Y), **FIXED), 5)[0]


def test_wrappers_that_should_change_nothing_change_nothing(plain):
    injected = optax.inject_hyperparams(jaxcurv.kfac, static_args="loss_fn")
    tx = optax.chain(optax.clip_by_global_norm(1e6), injected(loss_fn, (X, Y), **FIXED))
    chex.assert_trees_all_close(train(optax.apply_if_finite(tx, 3), 5)[0], plain, atol=1e-5)


def test_injected_hyperparameters_take_effect():
    injected = optax.inject_hyperparams(jaxcurv.kfac, static_args="loss_fn")
    tx = injected(loss_fn, (X, Y), **FIXED, inverse_period=2, momentum=0.5)
    step, state = jax.jit(stepper(tx)), tx.init(PARAMS)
    moved = flat(step((PARAMS, state), (X, Y))[0][0]) - flat(PARAMS)
    state.hyperparams["learning_rate"] = jnp.float32(0.01)
    np.testing.assert_allclose(
        flat(step((PARAMS, state), (X, Y))[0][0]) - flat(PARAMS), moved / 2, atol=1e-6
    )


def test_multi_steps_on_one_batch_match_single_steps(plain):
    tx = optax.MultiSteps(jaxcurv.kfac(loss_fn, (X, Y), **FIXED), 2)
    chex.assert_trees_all_close(train(tx, 10)[0], plain, atol=1e-5)


def test_factors_averaged_over_micro_batches_match_the_whole_batch():
    estimate = jaxcurv.fisher_estimator(loss_fn, "empirical")
    tx = jaxcurv.kfac(loss_fn, (X, Y), **FIXED)

    @jax.jit
    def both(params):
        halves = jax.vmap(lambda x, y: estimate(params, x, y))(
            X.reshape(2, 16, 4), Y.reshape(2, 16)
        )
        mean, state = jax.tree.map(lambda x: x.mean(0), halves), tx.init(params)
        sources = {"factors": mean.factors}, {"loss_args": (X, Y)}
        return [tx.update(mean.grads, state, params, **source)[0] for source in sources]

    chex.assert_trees_all_close(*both(PARAMS), atol=1e-5)


def test_partition_gives_kfac_its_part_and_adamw_the_rest():
    def head_loss(u, x, y):
        return loss_fn(PARAMS | {"u": u}, x, y)

    grads = jax.jit(jax.grad(loss_fn))(PARAMS, X, Y)
    alone = jaxcurv.kfac(head_loss, (X, Y), **FIXED)
    expected, _ = alone.update(grads["u"], alone.init(PARAMS["u"]), PARAMS["u"], loss_args=(X, Y))
    parts = {
        True: jaxcurv.kfac(loss_fn, (X, Y), example_params=PARAMS, **FIXED),
        False: optax.adamw(1e-3, weight_decay=0),
    }
    tx = optax.partition(parts, HEAD)
    updates, _ = jax.jit(tx.update)(
        grads, tx.init(PARAMS), PARAMS, loss_args=(X, Y), loss_params=PARAMS
    )
    np.testing.assert_allclose(updates["u"], expected, atol=1e-6)
    np.testing.assert_allclose(updates["w"], -1e-3 * np.sign(grads["w"]), rtol=1e-3)


def test_masked_names_the_arguments_that_it_needs():
    with pytest.raises(ValueError, match="example_params=params"):
        optax.masked(jaxcurv.kfac(loss_fn, (X, Y)), HEAD).init(PARAMS)
    tx = optax.masked(jaxcurv.kfac(loss_fn, (X, Y), example_params=PARAMS), HEAD)
    with pytest.raises(ValueError, match="loss_params=params"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, loss_args=(X, Y))


def test_parameters_outside_wrt_get_the_gradient_over_the_damping():
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, Y), damping=0.5, wrt=HEAD)
    updates, _ = tx.update(PARAMS, tx.init(PARAMS), PARAMS, loss_args=(X, Y))
    np.testing.assert_allclose(updates["w"], 2 * PARAMS["w"])


def test_links_that_drop_extra_arguments_are_named_with_the_way_round():
    tx = jaxcurv.kfac(loss_fn, (X, Y))
    with pytest.raises(ValueError, match=r"TrainState\.apply_gradients does"):
        TrainState.create(apply_fn=None, params=PARAMS, tx=tx).apply_gradients(grads=PARAMS)
    chain = optax.chain(optax.identity(), optax.MultiSteps(tx, 2))
    with pytest.raises(ValueError, match="Put it outermost"):
        chain.update(PARAMS, chain.init(PARAMS), PARAMS, loss_args=(X, Y))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("reset", [False, True])
def test_lookahead_with_the_batch_bound_goes_part_of_the_way(plain, reset):
    tx = jaxcurv.kfac(loss_fn, (X, Y), **FIXED)
    params = optax.LookaheadParams.init_synced(PARAMS)
    unbound = optax.lookahead(tx, 5, 0.5)
    with pytest.raises(ValueError, match=r"optax\.lookahead does"):
        unbound.update(PARAMS, unbound.init(params), params)

    def step(carry, _):
        bound = tx._replace(update=functools.partial(tx.update, loss_args=(X, Y)))
        grads = jax.grad(loss_fn)(carry[0].fast, X, Y)
        updates, state = optax.lookahead(bound, 5, 0.5, reset).update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, unbound.init(params)), length=5)
    np.testing.assert_allclose(flat(params.slow), (flat(PARAMS) + flat(plain)) / 2, atol=1e-5)


@pytest.mark.slow
def test_nnx_optimizer_trains_a_model_with_batch_norm_and_dropout():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(4, 16, rngs=rngs),
        nnx.BatchNorm(16, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(16, 3, rngs=rngs),
    )
    graph, _, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, x, y):
        model = nnx.merge(graph, params, rest, copy=True)
        return cross_entropy(model(x), y).mean(), nnx.state(model, nnx.Not(nnx.Param))

    tx = jaxcurv.kfac(loss, (rest, X, Y), has_aux=True)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        _, params, rest = nnx.split(model, nnx.Param, ...)
        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(params, rest, X, Y)
        optimizer.update(model, grads, loss_args=(rest, X, Y))
        nnx.update(model, new)
        return value

    history = [step(model, optimizer) for _ in range(30)]
    assert history[-1] < 0.6 * history[0]


@pytest.mark.slow
def test_an_equinox_module_with_functions_among_its_leaves_trains():
    model = eqx.nn.MLP(4, 3, 8, 1, key=jax.random.key(0))

    def loss(model, x, y):
        return cross_entropy(jax.vmap(model)(x), y).mean()

    tx = jaxcurv.kfac(loss, (X, Y))

    @eqx.filter_jit
    def step(model, state):
        value, grads = eqx.filter_value_and_grad(loss)(model, X, Y)
        updates, state = tx.update(grads, state, model, loss_args=(X, Y))
        return eqx.apply_updates(model, updates), state, value

    model, state, first = step(model, tx.init(model))
    for _ in range(30):
        model, state, last = step(model, state)
    assert last < 0.6 * first


@pytest.mark.slow
def test_integer_leaves_stay_as_they_are():
    params = PARAMS | {"order": np.array([2, 0, 3, 1], np.int32)}

    def loss(p, x, y):
        return loss_fn(p, jnp.asarray(x)[:, p["order"]], y)

    tx = jaxcurv.kfac(loss, (X, Y))

    @jax.jit
    def step(params):
        grads = jax.grad(loss, allow_int=True)(params, X, Y)
        updates, _ = tx.update(grads, tx.init(params), params, loss_args=(X, Y))
        return optax.apply_updates(params, updates)

    new = step(params)
    np.testing.assert_array_equal(new["order"], params["order"], strict=True)
    assert loss(new, X, Y) < loss(params, X, Y)


def test_the_damping_is_found_in_a_chain_by_the_name_of_the_state():
    tx = optax.chain(optax.clip(1.0), jaxcurv.kfac(loss_fn, (X, Y), **FIXED))
    assert optax.tree.get(train(tx, 1)[1], "KfacState").damping == pytest.approx(0.01)


def test_a_line_search_whose_function_takes_the_batch_shortens_a_wild_step():
    wild = jaxcurv.kfac(loss_fn, (X, Y), **FIXED | {"learning_rate": 50, "trust_radius": np.inf})
    searched = optax.chain(wild, optax.scale_by_backtracking_linesearch(30))

    @jax.jit
    def losses(params):
        value, grads = jax.value_and_grad(loss_fn)(params, X, Y)
        extra = {"value": value, "grad": grads, "loss_args": (X, Y)}
        extra["value_fn"] = lambda params, loss_args: loss_fn(params, *loss_args)
        steps = (tx.update(grads, tx.init(params), params, **extra)[0] for tx in (wild, searched))
        return value, *(loss_fn(optax.apply_updates(params, x), X, Y) for x in steps)

    before, without, after = losses(PARAMS)
    assert after < before < without


def test_sam_with_the_batch_bound_steps_by_the_gradient_after_an_ascent():
    tx = jaxcurv.kfac(loss_fn, (X, Y), **FIXED)
    bound = tx._replace(update=functools.partial(tx.update, loss_args=(X, Y)))
    sam = optax.contrib.sam(bound, optax.sgd(0.1), opaque_mode=True)

    def grad_fn(params, _=0):
        return jax.grad(loss_fn)(params, X, Y)

    @jax.jit
    def both(params):
        found = sam.update(grad_fn(params), sam.init(params), params, grad_fn=grad_fn)[0]
        uphill = optax.tree.add_scale(params, 0.1, grad_fn(params))
        return found, bound.update(grad_fn(uphill), tx.init(params), params)[0]

    chex.assert_trees_all_close(*both(PARAMS), atol=1e-6)


@pytest.mark.slow
def test_an_equinox_example_is_static_under_inject_hyperparams():
    model = eqx.nn.Linear(4, 3, key=jax.random.key(0))

    def loss(model, x, y):
        return cross_entropy(jax.vmap(model)(x), y).mean()

    injected = optax.inject_hyperparams(jaxcurv.kfac, static_args=("loss_fn", "example_params"))
    found, expected = (
        train(build(loss, (X, Y), example_params=model, **FIXED), 3, loss, model)[0]
        for build in (injected, jaxcurv.kfac)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-5)
