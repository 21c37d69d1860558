import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcurv
from jaxcurv.optim.kfac.inverses import invert
from tests.optim.problems import PARAMS, X, Y, assert_identical, flat, loss_fn, train

STEPS = 6


def mesh_of(*shape, kind=AxisType.Auto):
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, ("i", "j")[: len(shape)], (kind,) * len(shape), devices=devices)


def replica_step(tx, axis_name):
    def step(carry, batch):
        params, state = carry
        own = jax.tree.map(lambda x: x + 0.0 * lax.axis_index(axis_name), params)
        grads = lax.pmean(jax.grad(loss_fn)(own, *batch), axis_name)
        updates, state = tx.update(grads, state, params, loss_args=batch)
        return (optax.apply_updates(params, updates), state), None

    return step


def on_replicas(how, tx_of, xs, count=4):
    """Every replica's parameters and state, after a step on each of the batches `xs`."""
    axis_name = ("i", "j") if how == "two axes" else "i"
    tx = tx_of(axis_name)
    start = PARAMS, tx.init(PARAMS)

    def run(start, xs, y):
        return lax.scan(lambda c, x: replica_step(tx, axis_name)(c, (x, y)), start, xs)[0]

    if how in ("pmap", "vmap"):
        mapped = getattr(jax, how)(run, axis_name="i", in_axes=(None, 0, 0))
        mapped = jax.jit(mapped) if how == "vmap" else mapped
        return mapped(start, xs.reshape(len(xs), count, -1, 4).swapaxes(0, 1), Y.reshape(count, -1))
    mapped = jax.shard_map(
        lambda *args: jax.tree.map(lambda x: x[None], run(*args)),
        mesh=mesh_of(2, count // 2) if how == "two axes" else mesh_of(count),
        in_specs=(P(), P(None, axis_name), P(axis_name)),
        out_specs=P(axis_name),
        check_vma=how != "unchecked",
    )
    return jax.jit(mapped)(start, xs, Y)


def exact(axis_name=None):
    return jaxcurv.kfac(loss_fn, (X, Y), mode="exact", axis_name=axis_name)


@functools.cache
def on_one_device():
    return train(exact(), STEPS)[:2]


def assert_like_one_device(params, state):
    expected = on_one_device()
    chex.assert_trees_all_close(params, expected[0], atol=2e-4)
    statistics = [x.curvature.statistics for x in (state, expected[1])]
    chex.assert_trees_all_close(*statistics, rtol=1e-3, atol=2e-3)
    np.testing.assert_allclose(*(x["u"]["g"] for x in statistics), atol=2e-4)


def the_same_everywhere(stacked):
    first = jax.tree.map(lambda x: np.asarray(x)[0], stacked)
    assert_identical(
        jax.device_get(stacked), jax.tree.map(lambda x, y: np.stack([y] * len(x)), stacked, first)
    )
    return first


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "count"), [("pmap", 4), ("vmap", 4), ("checked", 8), ("unchecked", 4), ("two axes", 8)]
)
def test_replicas_match_one_large_batch(how, count):
    found = on_replicas(how, exact, np.stack([X] * STEPS), count)
    assert_like_one_device(*the_same_everywhere(found))


@pytest.mark.cpu
@pytest.mark.slow
def test_replicas_stay_identical_for_100_random_steps_with_a_nan_on_one():
    xs = np.stack([X] * 102)
    xs[[0, 50], 9] = np.nan
    found = on_replicas("checked", lambda i: jaxcurv.kfac(loss_fn, (X, Y), axis_name=i), xs)
    params, state = the_same_everywhere(found)
    assert (state.count, state.skipped) == (100, 2)
    assert loss_fn(params, X, Y) < 0.5 * loss_fn(PARAMS, X, Y)


@pytest.mark.cpu
def test_a_nan_that_only_one_replicas_factors_see_stops_them_all():
    tx = jaxcurv.scale_by_kfac(loss_fn, (X, Y), axis_name="i")
    x = X.reshape(4, 8, 4).copy()
    x[2, 0] = np.nan

    def update(x, y):
        return tx.update(PARAMS, tx.init(PARAMS), PARAMS, loss_args=(x, y))

    updates, state = the_same_everywhere(jax.pmap(update, "i")(x, Y.reshape(4, 8)))
    assert state.skipped == 1
    assert not flat(updates).any()


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_plain_jit_with_sharded_batch_and_parameters_matches_one_device(kind):
    mesh = mesh_of(2, 2, kind=kind)
    specs = {"b": P("j"), "scale": P("j"), "u": P(), "w": P(None, "j")}

    def loss(p, x, y):
        hidden = jnp.tanh(x @ p["w"] + p["b"]) * (1 + p["scale"])
        sharding = P("i") if kind == AxisType.Explicit else None
        logits = jnp.dot(hidden, p["u"], out_sharding=sharding)
        return jaxcurv.losses.softmax_cross_entropy(logits, y).mean()

    with jax.set_mesh(mesh):
        params = {k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in PARAMS.items()}
        args = jax.device_put((X, np.eye(3, dtype=np.float32)[Y]), NamedSharding(mesh, P("i")))
        found = train(jaxcurv.kfac(loss, args, mode="exact"), STEPS, loss, params, args)
    assert_like_one_device(*jax.device_get(found[:2]))


@pytest.mark.cpu
def test_factors_cross_replicas_only_when_they_are_refreshed():
    tx = exact("i")

    def update(state, x, y):
        return tx.update(PARAMS, state, PARAMS, loss_args=(x, y))

    mapped = jax.shard_map(update, mesh=mesh_of(4), in_specs=(P(), P("i"), P("i")), out_specs=P())
    program = jax.jit(mapped).lower(tx.init(PARAMS), X, Y).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) \(.*\{\n((?:.+\n)+?)\}", program, re.M))

    def always_run(name):
        yield bodies[name]
        for callee in re.findall(r"(?:calls|to_apply|body|condition)=(%[\w.-]+)", bodies[name]):
            yield from always_run(callee)

    entry = re.search(r"^ENTRY (%[\w.-]+)", program, re.M)[1]
    every_step, collective = "".join(always_run(entry)), r"all-(reduce|gather|to-all)|collective-"
    assert "conditional(" in every_step
    assert re.search(collective, program)
    assert not re.search(collective, every_step)


@pytest.mark.cpu
def test_each_replicas_inversions_fall_as_replicas_grow():
    factors = [jnp.ones((1, 24, 24))] * 16

    def operations(count):
        f = functools.partial(invert, axis_name="i")
        mapped = jax.shard_map(f, mesh=mesh_of(count), in_specs=P(), out_specs=P())
        text = str(jax.make_jaxpr(mapped)(factors))
        return sum(map(int, re.findall(r"f32\[(\d+),24,24\]\S* = cholesky", text)))

    assert [operations(count) for count in (1, 2, 4, 8)] == [16, 8, 4, 2]


@pytest.mark.cpu
def test_factors_of_different_sizes_go_to_different_replicas(monkeypatch):
    def whose(matrices):
        return jnp.zeros_like(matrices) + lax.axis_index("i")

    monkeypatch.setattr("jaxcurv._core.sweeps.inverse", whose)
    factors = [jnp.ones((stack, n, n)) for stack, n in [(1, 2), (2, 5), (1, 3), (1, 5)]]
    found = jax.pmap(lambda _: invert(factors, "i"), "i")(jnp.arange(8))
    assert [x[0, :, 0, 0].tolist() for x in found] == [[4], [0, 1], [3], [2]]


def test_an_unbound_axis_name_is_explained():
    tx = exact("batch")
    with pytest.raises(ValueError, match="no enclosing map binds 'batch'"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, loss_args=(X, Y))
