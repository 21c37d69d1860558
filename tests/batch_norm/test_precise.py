import itertools
import sys
import weakref

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxcurv import batch_norm
from jaxcurv.batch_norm.precise import update_bn_stats
from tests.batch_norm.test_layer import MAPS, normal, replicate
from tests.optional import import_nnx

PARAMS, STATS = batch_norm.init(3)
BATCHES = [(1 + i) * normal(n, 3, seed=i) + i for i, n in enumerate([8, 8, 5])]


def forward(stats, x):
    return batch_norm.apply(PARAMS, stats, x)[1]


def expected(batches, estimator, ddof=0):
    batches = [np.asarray(x, "float64") for x in batches]
    if estimator == "population":
        rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in batches])
        return rows.mean(0), rows.var(0)
    rows = [x.reshape(-1, x.shape[-1]) for x in batches]
    moments = [(x.mean(0), x.var(0, ddof=ddof)) for x in rows]
    return np.average(moments, 0, [len(x) for x in batches])


def normalised(x, mean, var):
    return (x - mean) / np.sqrt(var + 1e-5)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("shape", [(16, 8, 24), (16, 8, 24, 8), (16, 8, 4, 12, 6)])
def test_800_batches_in_float32_give_the_mean_of_the_batch_statistics(shape):
    params, stats = batch_norm.init(8)
    batches = normal(8, *shape)
    new = update_bn_stats(
        lambda stats, x: batch_norm.apply(params, stats, x, axis=1)[1],
        *(stats, itertools.cycle(batches), 800),
    )
    assert np.allclose(new[:2], expected(np.moveaxis(batches, 2, -1), "average", ddof=1))


def test_population_matches_fvcore(x64, reference):
    data = reference("precise_bn")
    params, stats = zip(batch_norm.init(3), batch_norm.init(4), strict=True)

    def network(stats, x):
        new = []
        for i in 0, 1:
            w, layout = data[f"params/w{i}"], ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
            x, layer_stats = batch_norm.apply(params[i], stats[i], x + data[f"params/b{i}"])
            x, new = jax.nn.relu(x), [*new, layer_stats]
        return new

    batches = [data[f"batches/{i}"] for i in range(4)]
    for i, new in enumerate(update_bn_stats(network, stats, batches, None, "population")):
        assert_allclose(new.mean, data[f"population/mean{i}"], rtol=1e-9)
        assert_allclose(new.var, data[f"population/var{i}"], rtol=1e-9)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([(2, 1), (2, 7), (5, 3)]), min_size=1, max_size=6),
    st.sampled_from(["average", "population"]),
    st.sampled_from([0.0, 1e4]),
    st.sampled_from([0.0, 1e6, np.nan]),
)
def test_any_ragged_batches_match_numpy_whatever_the_old_statistics(shapes, estimator, mean, old):
    batches = [mean + 9 * normal(*shape, 3, seed=i) + i for i, shape in enumerate(shapes)]
    stats = STATS._replace(mean=STATS.mean + old, var=STATS.var + old)
    new = update_bn_stats(forward, stats, batches, None, estimator)
    assert_allclose(new[:2], expected(batches, estimator, ddof=1), rtol=1e-4, atol=1e-5)


def test_a_slow_drift_at_a_large_mean_is_not_rounded_away():
    batches = [1e4 + np.float32(i >= 300) / 8 + BATCHES[0] for i in range(600)]
    new = update_bn_stats(forward, STATS, batches, None)
    assert_allclose(new.mean, expected(batches, "average")[0], rtol=0, atol=3e-3)


# Each model is batch norm, tanh, batch norm. `apply(stats, x, train)` gives the output and the new
# statistics, where `train` has a flag for each layer.
def linen_model(momentum, dtype=jnp.float32):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            options = {"param_dtype": dtype, "force_float32_reductions": False}
            x = jnp.tanh(nn.BatchNorm(not train[0], momentum=momentum, **options)(x))
            return nn.BatchNorm(not train[1], momentum=0.5, **options)(x)

    variables = Model().init(jax.random.key(0), BATCHES[0], (False, False))

    def apply(stats, x, train):
        y, new = Model().apply(variables | {"batch_stats": stats}, x, train, mutable="batch_stats")
        return y, new["batch_stats"]

    return apply, variables["batch_stats"]


def nnx_model(momentum):
    nnx = import_nnx()
    layers = [nnx.BatchNorm(3, momentum=m, rngs=nnx.Rngs(0)) for m in (momentum, 0.5)]
    graph, stats = nnx.split(nnx.Sequential(*layers))  # With the parameters, which must not move.

    def apply(stats, x, train):
        model = nnx.merge(graph, stats, copy=True)
        x = jnp.tanh(model.layers[0](x, use_running_average=not train[0]))
        return model.layers[1](x, use_running_average=not train[1]), nnx.state(model)

    return apply, stats


def haiku_model(momentum):
    @hk.transform_with_state
    def model(x, train):
        x = jnp.tanh(hk.BatchNorm(False, False, momentum)(x, train[0]))
        return hk.BatchNorm(False, False, 0.5)(x, train[1])

    params, stats = jax.jit(model.init, static_argnums=2)(None, BATCHES[0], (True, True))
    return lambda stats, x, train: model.apply(params, stats, None, x, train), stats


def equinox_model(momentum, mode="batch"):
    layers, stats = eqx.nn.make_with_state(
        lambda: [eqx.nn.BatchNorm(3, "batch", momentum=m, mode=mode) for m in (momentum, 0.5)]
    )()

    def apply(stats, x, train):
        def one(x, stats):
            x, stats = layers[0](x, stats, inference=not train[0])
            return layers[1](jnp.tanh(x), stats, inference=not train[1])

        return jax.vmap(one, (0, None), (0, None), axis_name="batch")(x, stats)

    return apply, stats


def equinox_ema_model(momentum):
    return equinox_model(momentum, "ema")


MODELS = [linen_model, nnx_model, haiku_model, equinox_model, equinox_ema_model]


def assert_evaluates_with(apply, stats, first, second, tolerance=2e-5):
    """Judges the statistics by the framework's own evaluation mode, not by their layout."""
    x = BATCHES[1]
    y = normalised(np.tanh(normalised(x, *first)), *second)
    assert_allclose(apply(stats, x, (False, False))[0], y, atol=tolerance)


def hidden_layer(batches):
    return [np.tanh(normalised(x, x.mean(0), x.var(0))) for x in batches]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("momentum", "estimator"), [(0.0, "average"), (0.9999, "population")])
def test_frameworks_evaluate_and_train_on_from_the_precise_statistics(model, momentum, estimator):
    apply, stats = model(momentum)
    apply = jax.jit(apply, static_argnums=2)
    train = lambda stats, x: apply(stats, x, (True, True))[1]  # noqa: E731
    batches = BATCHES if estimator == "population" else BATCHES[:2]
    stats = train(stats, 50 + BATCHES[0])
    new = update_bn_stats(train, stats, batches, None, estimator)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(new)) == [
        jax.typeof(leaf) for leaf in jax.tree.leaves(stats)
    ]
    first, second = (np.array(expected(b, estimator)) for b in (batches, hidden_layer(batches)))
    assert_evaluates_with(apply, new, first, second)

    x = BATCHES[0]
    moved = momentum * first + (1 - momentum) * expected([x], "average")
    assert_evaluates_with(apply, apply(new, x, (True, False))[1], moved, second)


@pytest.mark.parametrize("model", MODELS)
def test_a_layer_in_evaluation_mode_keeps_and_uses_its_statistics(model):
    apply, stats = model(0.9)
    apply, batches = jax.jit(apply, static_argnums=2), BATCHES[:2]
    stats = update_bn_stats(lambda s, x: apply(s, x, (True, True))[1], stats, batches[1:], 1)
    new = update_bn_stats(lambda s, x: apply(s, x, (False, True))[1], stats, batches, None)
    first = expected(batches[1:], "average")
    second = expected([np.tanh(normalised(x, *first)) for x in batches], "average")
    assert_evaluates_with(apply, new, first, second)
    with pytest.raises(ValueError, match="updates none of the statistics"):
        update_bn_stats(lambda s, x: apply(s, x, (False, False))[1], stats, batches, None)


def test_bfloat16_statistics_lose_only_their_own_rounding():
    apply, stats = linen_model(0.999, jnp.bfloat16)
    new = update_bn_stats(lambda s, x: apply(s, x, (True, True))[1], stats, BATCHES[:2], None)
    var = new["BatchNorm_0"]["var"]
    assert var.dtype == jnp.bfloat16
    assert_allclose(var.astype("float32"), expected(BATCHES[:2], "average")[1], rtol=2**-8)


def test_layers_stacked_by_scan_keep_their_own_momentum():
    def network(stats, x):
        def block(x, layer):
            return 2 * x, batch_norm.apply(PARAMS, layer[0], x, momentum=layer[1])[1]

        return jax.lax.scan(block, x, (stats, jnp.array([0.3, 0.0, 0.01])))[1]

    stats = jax.tree.map(lambda x: jnp.stack([x] * 3), STATS)
    new = update_bn_stats(network, stats, BATCHES, None, "population")
    var = expected(BATCHES, "population")[1]
    assert_allclose(new.var, [var, np.ones(3), 16 * var], rtol=1e-5)


def custom(stats, x):
    return {"mu": 0.7 * stats["mu"] + 0.3 * x.mean(0), "s2": 0.8 * stats["s2"] + 0.2 * x.var(0)}


CUSTOM = {"mu": jnp.zeros(3), "s2": jnp.ones(3)}


def test_an_unknown_structure_raises_until_it_is_described_or_ignored():
    with pytest.raises(ValueError, match=r"no batch-norm statistics(.|\n)*mu\n  s2"):
        update_bn_stats(custom, CUSTOM, BATCHES, None)
    stats, batches = {"a": STATS, "b": CUSTOM, "key": jax.random.key(0)}, BATCHES[:2]

    def both(stats, x):
        key = jax.random.split(stats["key"])[0]
        return {"a": forward(stats["a"], x), "b": custom(stats["b"], x), "key": key}

    with pytest.raises(ValueError, match="no known batch-norm layer:\n  b/mu\n  b/s2\n"):
        update_bn_stats(both, stats, batches, None)
    new = update_bn_stats(both, stats, batches, None, layers=[("b/mu", "b/s2")])["b"]
    assert_allclose([new["mu"], new["s2"]], expected(batches, "average"), rtol=1e-5)
    new = update_bn_stats(both, stats, batches, None, ignore=["b/mu", "b/s2"])
    assert new["b"]["mu"] is CUSTOM["mu"]
    assert new["key"] is stats["key"]


def test_a_layer_counts_only_the_batches_that_reach_it():
    def network(stats, batch):
        x, reached = batch
        new = jax.lax.cond(reached, custom, lambda stats, x: stats, stats[1], x)
        return forward(stats[0], x), new

    stats, options = (STATS, CUSTOM), {"layers": [("1/mu", "1/s2")]}
    batches = [(BATCHES[0], True), (BATCHES[1], False), (0 * BATCHES[1], True)]
    new = update_bn_stats(network, stats, batches, None, **options)
    assert_allclose(new[1]["s2"], BATCHES[0].var(0) / 2, rtol=1e-5)
    with pytest.raises(ValueError, match=r"index 1 updates statistics that the first left alone"):
        update_bn_stats(network, stats, batches[1:], None, **options)


def test_training_that_reads_the_running_statistics_is_refused():
    def network(stats, x):
        return custom(stats, x + jnp.tanh(stats["mu"]))

    with pytest.raises(ValueError, match="depend on the batch alone:\n  mu, s2"):
        update_bn_stats(network, CUSTOM, BATCHES[:2], None, layers=[("mu", "s2")])


def test_new_parameters_in_the_same_closure_are_used_and_need_no_compilation(caplog):
    def network(stats, x):
        return forward(stats, x * scale)

    for scale in np.float32([[1, 1, 1], [1, 2, 3]]):
        caplog.clear()
        with jax.log_compiles():
            new = update_bn_stats(network, STATS, BATCHES[:2], None, "population")
        assert_allclose(new.var, scale**2 * expected(BATCHES[:2], "population")[1], rtol=1e-5)
    assert "XLA compilation" not in caplog.text
    for scale in 2.0, 3.0:  # A Python number is part of the program.
        new = update_bn_stats(network, STATS, BATCHES[:2], None, "population")
        assert_allclose(new.var, scale**2 * expected(BATCHES[:2], "population")[1], rtol=1e-5)


def test_takes_exactly_num_iters_with_one_pass_each_and_keeps_no_batches():
    taken, passes, traces = [], [], []

    def endless():
        while True:
            assert sum(ref() is not None for ref in taken) <= 3
            taken.append(weakref.ref(x := jnp.array(BATCHES[0])))
            yield x

    def network(stats, x):
        traces.append(1)
        jax.debug.callback(lambda: passes.append(1))
        return forward(stats, x)

    update_bn_stats(network, STATS, endless(), 20)
    jax.effects_barrier()
    assert (len(taken), len(passes), len(traces)) == (20, 22, 1)


def test_a_loader_may_refill_one_buffer():
    def loader(buffer):
        for x in BATCHES[:2] * 20:
            buffer[:] = x
            yield buffer

    new = update_bn_stats(forward, STATS, loader(np.empty((8, 3), "float32")), None)
    assert_allclose(new.mean, expected(BATCHES[:2], "average")[0], rtol=1e-5)


def test_progress_bar_counts_batches_or_names_its_extra(capsys, monkeypatch):
    update_bn_stats(forward, STATS, BATCHES, 2, progress=True)
    assert "2/2" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"jaxcurv\[progress\]"):
        update_bn_stats(forward, STATS, BATCHES, 2, progress=True)


def spoiled(value):
    return [BATCHES[0], np.where(np.eye(8, 3), np.float32(value), BATCHES[0]), BATCHES[1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_iters": 5}, "num_iters=5, but batches ended after 3"),
        ({"batches": []}, "ended after 0"),
        ({"num_iters": 0}, "num_iters=0"),
        ({"estimator": "median"}, "'average' or 'population'"),
        ({"batches": spoiled(np.nan)}, "index 1 gives non-finite statistics:\n  mean, var"),
        ({"batches": spoiled(np.inf)[1:]}, "index 0 gives non-finite statistics"),
        ({"batches": [1.0]}, "Pass batch_size="),
        ({"batch_size": lambda x: -1}, "negative or non-finite size"),
        ({"batch_size": lambda x: 0}, "size zero do not count"),
        ({"batch_size": lambda x: x[0]}, "batch_size returned shape"),
        ({"forward": lambda stats, x: stats}, "updates none of the statistics"),
        ({"forward": lambda stats, x: (x, stats)}, "result of forward does not match stats"),
        ({"forward": lambda s, x: jax.tree.map(jnp.bfloat16, forward(s, x))}, "too coarse"),
        ({"layers": [("mean", "variance")]}, "does not name a mean and a variance"),
        ({"ignore": ["u"]}, "ignore="),
        ({"axis_name": "i"}, "no enclosing map binds 'i'"),
    ],
)
def test_bad_input_is_named_and_leaves_the_statistics_alone(change, message):
    arguments = {"forward": forward, "stats": STATS, "batches": BATCHES, "num_iters": None}
    with pytest.raises(ValueError, match=message):
        update_bn_stats(**arguments | change)
    assert_array_equal(STATS[:2], [np.zeros(3), np.ones(3)])


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", MAPS)
def test_uneven_replicas_pool_all_rows_and_fail_together(kind):
    xs = normal(8, 2, 4, 3) + normal(8, 2, 1, 1)
    sizes = np.array([[0, 0], [0, 3], [4, 0], [2, 2], [3, 4], [4, 4], [2, 3], [4, 2]])
    masks = np.arange(4) < sizes[..., None]
    estimator = "average" if kind in ("pmap", "unchecked") else "population"

    def update(axis_name, xs, masks):
        def network(stats, batch):
            x, mask = batch
            flax, variables = nn.BatchNorm(False, use_bias=False, use_scale=False), {}
            variables["batch_stats"] = stats[1]
            new = flax.apply(variables, x, mask=mask[:, None], mutable=True)[1]["batch_stats"]
            return batch_norm.apply(PARAMS, stats[0], x, mask=mask)[1], new

        stats, batches = (
            (STATS, {"mean": STATS.mean, "var": STATS.var}),
            zip(xs, masks, strict=True),
        )
        size = lambda batch: batch[1].sum()  # noqa: E731
        return update_bn_stats(network, stats, batches, 2, estimator, axis_name, batch_size=size)

    update = replicate(kind, update)
    own, flax = update(xs, masks)
    batches = [x[:n] for x, n in zip(xs.reshape(-1, 4, 3), sizes.flat, strict=True) if n]
    for new, ddof in (own[:2], 1), ((flax["mean"], flax["var"]), 0):
        new = np.stack(new, 1)
        assert_allclose(new[0], expected(batches, estimator, ddof), rtol=1e-5, atol=1e-6)
        assert_array_equal(new, np.broadcast_to(new[0], new.shape))
    xs[5, 1, 0, 0] = np.nan
    assert np.isnan(update(xs, masks)[0][:2]).all()


@pytest.mark.cpu
@pytest.mark.parametrize("estimator", ["average", "population"])
def test_synchronised_layers_give_replicated_statistics_of_the_whole_batches(estimator):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(None, "i"), out_specs=P())
    def update(xs):
        network = lambda stats, x: batch_norm.apply(PARAMS, stats, x, axis_name="i")[1]  # noqa: E731
        return update_bn_stats(network, STATS, xs, 4, estimator, "i")

    xs = normal(5, 8, 3) + normal(5, 8, 1)
    assert_allclose(update(xs)[:2], expected(xs[:4], estimator, ddof=1), rtol=1e-5, atol=1e-6)


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("features", [None, "j"])
def test_sharded_batches_and_statistics_match_one_device(axis_type, features):
    mesh = jax.make_mesh((2, 3), ("i", "j"), (axis_type,) * 2, devices=jax.devices()[:6])
    batches, stats = jax.device_put(BATCHES[:2], NamedSharding(mesh, P("i", features))), STATS
    if features:
        mean, var = jax.device_put(STATS[:2], NamedSharding(mesh, P(features)))
        stats = STATS._replace(mean=mean, var=var)
    new = update_bn_stats(forward, stats, batches, None, "population")
    assert_allclose(new[:2], expected(BATCHES[:2], "population"), rtol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["shard_map", "pmap"])
def test_traced_stacks_of_unsynchronised_replicas_pool_all_rows(kind):
    xs = normal(8, 3, 4, 3) + normal(8, 3, 1, 1)
    update = replicate(kind, lambda i, xs: update_bn_stats(forward, STATS, xs, 3, "population", i))
    new = np.stack(update(xs)[:2], 1)
    assert_allclose(new[0], expected(xs, "population"), rtol=1e-5, atol=1e-6)
    assert_array_equal(new, np.broadcast_to(new[0], new.shape))


def test_a_traced_stack_lowers_for_accelerators_to_a_loop_with_no_callback():
    def code(count):
        update = jax.jit(lambda xs: update_bn_stats(forward, STATS, xs, None))
        return jax.export.export(update, platforms=("cuda", "tpu"))(normal(count, 4, 3))

    short, long = (code(count).mlir_module() for count in (3, 30))
    assert "custom_call" not in long
    assert short.count("stablehlo.") == long.count("stablehlo.")
