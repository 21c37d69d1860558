import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

from jaxcurv import batch_norm, update_bn_stats


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def layer(features, dtype="float32"):
    params = {"scale": normal(features, seed=1), "shift": normal(features, seed=2)}
    return jax.tree.map(lambda x: x.astype(dtype), (params, batch_norm.init(features)[1]))


def textbook(params, x, axis=-1):
    """The output, the mean and the unbiased variance, in float64."""
    x = np.moveaxis(np.asarray(x, "float64"), axis, -1)
    rows = x.reshape(-1, x.shape[-1])
    y = (x - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5) * params["scale"] + params["shift"]
    return np.moveaxis(y, -1, axis), rows.mean(0), rows.var(0, ddof=1)


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(2, 4), min_size=2, max_size=5), st.data())
def test_training_matches_the_textbook_for_any_rank_and_axis(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    (params, stats), x = layer(shape[axis]), 3 + normal(*shape)
    y, new = jax.jit(lambda x: batch_norm.apply(params, stats, x, axis=axis))(x)
    expected, mean, var = textbook(params, x, axis)
    assert_allclose(y, expected, atol=2e-5)
    assert_allclose(new.mean, 0.1 * mean, rtol=1e-5)
    assert_allclose(new.var, 0.9 + 0.1 * var, rtol=1e-5)
    assert new.rows == x.size // shape[axis]


def test_evaluation_normalises_by_the_stored_statistics_and_needs_no_map():
    (params, stats), x = layer(3), normal(1, 3)
    stats = stats._replace(mean=normal(3, seed=3), var=np.float32([1, 4, 9]))
    y, new = batch_norm.apply(params, stats, x, train=False, eps=0.0, axis_name="i")
    assert_allclose(y, (x - stats.mean) / [1, 2, 3] * params["scale"] + params["shift"], rtol=1e-5)
    assert new is stats


@pytest.mark.parametrize("spread", [1.0, 1e-2, 0.0])
def test_float32_stays_accurate_at_a_mean_of_ten_thousand(spread):
    (params, stats), x = layer(3), 10_000.1 + spread * normal(50_000, 3)
    y, new = jax.jit(lambda x: batch_norm.apply(params, stats, x, momentum=1.0))(x)
    expected, mean, var = textbook(params, x)
    assert_allclose(y, expected, atol=1e-3)
    assert_allclose(new.mean, mean, rtol=1e-7)
    assert_allclose(new.var, var, rtol=1e-4, atol=1e-10)
    assert (new.var >= 0).all()


def test_derivatives_match_finite_differences_to_second_order(x64):
    (params, stats), x = layer(2, "float64"), normal(5, 2, dtype="float64")
    f = jax.jit(lambda params, x: batch_norm.apply(params, stats, x)[0])
    check_grads(f, (params, x), order=2, eps=1e-6)


def test_bfloat16_is_reduced_and_stored_in_float32():
    params, stats = batch_norm.init(3, dtype=jnp.bfloat16)
    x = jnp.asarray(5 + normal(4096, 3), jnp.bfloat16)
    y, new = jax.jit(lambda x: batch_norm.apply(params, stats, x, momentum=1.0))(x)
    assert y.dtype == jnp.bfloat16
    assert {leaf.dtype for leaf in new} == {np.dtype("float32")}
    assert_allclose(new.var, np.asarray(x, "float64").var(0, ddof=1), rtol=1e-5)


def test_masked_rows_change_neither_results_nor_gradients():
    (params, stats), x = layer(3), normal(4, 3, 5)
    mask = np.arange(5) < np.array([5, 0, 2, 3])[:, None]
    padded = np.where(mask[:, None], x, np.nan)

    @jax.jit
    def run(x, mask):
        def loss(params):
            y, new = batch_norm.apply(params, stats, x, axis=1, mask=mask)
            return jnp.sum(y**3), new

        return jax.value_and_grad(loss, has_aux=True)(params)

    rows = x.transpose(0, 2, 1)[mask]
    for a, b in zip(*map(jax.tree.leaves, (run(padded, mask), run(rows, None))), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)
    (loss, new), _ = run(padded, np.zeros_like(mask))
    assert loss == 0
    jax.tree.map(assert_array_equal, new, stats)


def replicate(kind, f):
    """Maps `f(axis_name, *arrays)` over a leading axis of 8, and stacks each replica's result."""
    if kind in ("vmap", "pmap"):
        return jax.jit(getattr(jax, kind)(lambda *args: f("i", *args), axis_name="i"))
    shape, names = ((2, 4), ("i", "j")) if kind == "two axes" else ((8,), ("i",))
    mesh = jax.make_mesh(shape, names, (AxisType.Auto,) * len(shape))

    def local(*args):
        return jax.tree.map(lambda x: x[None], f(names, *jax.tree.map(lambda x: x[0], args)))

    specs = {"in_specs": P(names), "out_specs": P(names)}
    return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=kind != "unchecked", **specs))


MAPS = ["vmap", "pmap", "shard_map", "unchecked", "two axes"]


@pytest.mark.cpu
@pytest.mark.parametrize("kind", MAPS)
def test_uneven_replicas_match_one_device_in_value_and_gradient(kind):
    (params, stats), x = layer(3), normal(8, 4, 3) + normal(8, 1, 1)
    mask = np.arange(4) < np.array([0, 1, 4, 2, 3, 4, 4, 1])[:, None]

    def step(axis_name, x, mask):
        def loss(x):
            y, new = batch_norm.apply(params, stats, x, axis_name=axis_name, mask=mask)
            return jnp.sum(y**3), (y, new)

        return jax.grad(loss, has_aux=True)(x)

    grads, (y, new) = replicate(kind, step)(x, mask)
    expected, mean, var = textbook(params, x[mask])
    assert_allclose(np.asarray(y)[mask], expected, atol=1e-5)
    assert_allclose(new.mean, np.tile(0.1 * mean, (8, 1)), rtol=1e-5)
    assert_allclose(new.var, np.tile(0.9 + 0.1 * var, (8, 1)), rtol=1e-5)
    whole = jax.jit(step, static_argnums=0)(None, x[mask], None)[0]
    assert_allclose(np.asarray(grads)[mask], whole, atol=1e-4)


@pytest.mark.cpu
def test_replicas_hold_identical_statistics_after_100_steps_and_after_a_nan():
    (params, stats), xs = layer(3), normal(8, 100, 2, 3)
    xs[5, 50, 0, 0] = np.nan

    def train(axis_name, xs):
        def step(stats, x):
            return batch_norm.apply(params, stats, x, axis_name=axis_name)[1], None

        return jax.lax.scan(step, stats, xs)[0]

    for leaf in map(np.asarray, replicate("shard_map", train)(xs)):
        assert_array_equal(leaf, np.broadcast_to(leaf[0], leaf.shape))


@pytest.mark.cpu
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_jit_on_a_sharded_batch_matches_one_device(axis_type):
    mesh = jax.make_mesh((4, 2), ("i", "j"), (axis_type,) * 2)
    (params, stats), x, mask = layer(2), normal(8, 5, 2), np.arange(8) < 7
    shardings = NamedSharding(mesh, P("i", None, "j")), NamedSharding(mesh, P("i"))
    apply = jax.jit(lambda x, mask: batch_norm.apply(params, stats, x, mask=mask))
    with jax.set_mesh(mesh):
        y, new = apply(*jax.device_put((x, mask), shardings))
    expected, _, var = textbook(params, x[:7])
    assert_allclose(np.asarray(y)[:7], expected, atol=1e-5)
    assert_allclose(new.var, 0.9 + 0.1 * var, rtol=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowers_for_accelerators_with_no_callback(platform):
    traced = jax.jit(batch_norm.apply).trace(*layer(3), normal(4, 3))
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


def test_params_and_stats_survive_orbax_and_flax_serialization(tmp_path):
    blank = batch_norm.init(3)
    saved = layer(3)[0], batch_norm.apply(*blank, normal(4, 3))[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", saved)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "layer", blank)
    from_flax = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(saved))
    for restored in from_orbax, from_flax:
        jax.tree.map(assert_array_equal, restored, saved)
    names = jax.tree.map(lambda _: 0, flax.serialization.to_state_dict(saved))
    assert names == {"0": {"scale": 0, "shift": 0}, "1": {"mean": 0, "var": 0, "rows": 0}}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": normal(4, 1)}, ValueError, r"scale has shape \(3,\), not \(1,\)"),
        ({"x": normal(1, 3)}, ValueError, "fewer than two values"),
        ({"x": normal(4, 3) * 1j}, TypeError, "complex"),
        ({"stats": batch_norm.init(1)[1]}, ValueError, "mean has shape"),
        ({"stats": {}}, TypeError, "not a Stats"),
        ({"axis": 2}, ValueError, "axis=2"),
        ({"axis_name": "i"}, ValueError, "no enclosing map binds 'i'"),
        ({"mask": np.ones(3)}, ValueError, "mask has shape"),
        ({"momentum": 1.5}, ValueError, "momentum=1.5"),
    ],
)
def test_bad_input_is_named(change, error, message):
    params, stats = layer(3)
    with pytest.raises(error, match=message):
        batch_norm.apply(**{"params": params, "stats": stats, "x": normal(4, 3)} | change)


def test_a_traced_train_flag_is_named():
    with pytest.raises(TypeError, match="train is traced"):
        jax.jit(batch_norm.apply)(*layer(3), normal(4, 3), True)


def test_no_momentum_averages_all_batches_equally():
    params, stats = layer(3)
    batches = [i + normal(4, 3, seed=i) for i in range(4)]
    kept = [4, 2, 0, 3]

    @jax.jit
    def forward(stats, batch):
        return batch_norm.apply(params, stats, batch[0], momentum=None, mask=batch[1])[1]

    masked = [(x, np.arange(4) < n) for x, n in zip(batches, kept, strict=True)]
    rows = [x[:n] for x, n in zip(batches, kept, strict=True) if n]
    with jax.numpy_rank_promotion("raise"):
        for batch in masked:
            stats = forward(stats, batch)
        precise = update_bn_stats(forward, stats, masked, None, "population")
    assert_allclose(stats.mean, np.mean([x.mean(0) for x in rows], 0), rtol=1e-5)
    assert_allclose(stats.var, np.mean([x.var(0, ddof=1) for x in rows], 0), rtol=1e-5)
    assert_allclose(precise.var, np.concatenate(rows).var(0), rtol=1e-5)
