"""The estimator gives one answer however the batch and the parameters are spread."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcurv import describe, fisher_estimator, losses
from jaxcurv.losses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests.dense_answers import arrays, assert_close, l2, normal

pytestmark = pytest.mark.usefixtures("x64")

KEY = jax.random.key(0)
PARAMS = arrays(table=(6, 4), positions=(3, 4), w=(4, 4), b=(4,), s=(4,), odd=(4, 4), f=(2, 4, 4))
TOKENS = np.random.default_rng(0).integers(6, size=(8, 2))
# Under four replicas, the second has nothing but padding.
MASK = np.array([[1, 1], [1, 0], [0, 0], [0, 0], [1, 1], [1, 1], [1, 0], [0, 0]], float)


def loss_fn(p, tokens, mask, axis_name=None, sharding=None):
    def step(h, x):
        h = jnp.tanh(jnp.dot(h, p["w"], out_sharding=sharding) + p["b"] + x)
        return h, h

    x = p["table"].at[tokens].get(out_sharding=sharding) + p["positions"][:2]
    layout = ("NWC", "WIO", "NWC")
    x = lax.conv_general_dilated(x, p["f"], (1,), "SAME", dimension_numbers=layout)
    h = lax.scan(step, x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1)
    center = lax.pmean(h.mean(0), axis_name) if axis_name else h.mean(0)
    h = jax.nn.relu(h - center) * p["s"] @ jnp.sin(p["odd"])
    logits = jnp.dot(h, p["table"].T, out_sharding=sharding)
    return jnp.mean(cross_entropy(logits, tokens) * mask)


def estimator(mode, axis_name=None, sharing="expand", sharding=None):
    loss = functools.partial(loss_fn, axis_name=axis_name, sharding=sharding)
    estimate = fisher_estimator(
        loss, mode, axis_name=axis_name, sharing=sharing, compute_params_stats=True
    )
    return functools.partial(estimate, key=KEY)


@functools.cache
def on_one_device(mode, sharing="expand"):
    return estimator(mode, sharing=sharing)(PARAMS, TOKENS, MASK)


def dense(out):
    """Sums of rows are means over the replicas, so only the matrix is comparable."""
    out = jax.device_get(out)
    return out._replace(factors=jax.jit(lambda f: f.to_dense())(out.factors))


def mapped(transform, f, axis_name):
    def call(params, *batch):
        batch = [x.reshape(4, -1, *x.shape[1:]) for x in batch]
        results = transform(f, axis_name=axis_name, in_axes=(None, 0, 0))(params, *batch)
        return jax.tree.map(lambda x: np.asarray(x)[-1], results)

    return call


def sharded(check_vma, f, axis_name):
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mesh = jax.make_mesh((4, 2)[: len(names)], names, (AxisType.Auto,) * len(names))
    specs = P(), P(names), P(names)
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma))


MAPS = {
    "pmap": functools.partial(mapped, jax.pmap),
    "vmap": functools.partial(mapped, jax.vmap),
    "shard_map": functools.partial(sharded, True),
    "unchecked": functools.partial(sharded, False),
}


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis_name", "mode", "sharing"),
    [
        ("pmap", "i", "gradients", "expand"),
        ("vmap", "i", "exact", "reduce"),
        ("shard_map", "i", "exact", "reduce"),
        ("shard_map", ("i", "j"), "exact", "reduce"),
        ("unchecked", "i", "gradients", "expand"),
    ],
)
def test_replicas_match_one_large_batch(name, axis_name, mode, sharing):
    actual = MAPS[name](estimator(mode, axis_name, sharing), axis_name)(PARAMS, TOKENS, MASK)
    assert_close(dense(actual), dense(on_one_device(mode, sharing)))


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("axis_type", "mode", "sharing"),
    [
        (AxisType.Auto, "gradients", "expand"),
        (AxisType.Explicit, "gradients", "expand"),
        (AxisType.Explicit, "exact", "reduce"),
    ],
)
def test_sharded_batch_and_parameters_under_jit_match_one_device(axis_type, mode, sharing):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    specs = dict.fromkeys(PARAMS, P()) | {"w": P(None, "model"), "table": P("model")}
    params = {k: jax.device_put(x, NamedSharding(mesh, specs[k])) for k, x in PARAMS.items()}
    by_example = NamedSharding(mesh, P("data"))
    estimate = estimator(mode, None, sharing, by_example if mesh.explicit_axes else None)
    with jax.set_mesh(mesh):
        actual = estimate(params, *jax.device_put((TOKENS, MASK), by_example))
    assert_close(actual, on_one_device(mode, sharing))


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["vmap", "shard_map"])
@pytest.mark.parametrize("mode", ["gradients", "curvature_prop"])
def test_each_replica_draws_its_own_noise(name, mode):
    estimate = fisher_estimator(l2(lambda w, x, _: x @ w), mode, axis_name="i")
    f = MAPS[name](lambda *args: estimate(*args, key=KEY).factors.blocks["params"]["g"], "i")
    # One example on each replica gives one outer product, and equal noise would repeat it.
    assert np.linalg.matrix_rank(np.asarray(f(normal(1, 16), np.ones((4, 1)), np.ones(4)))[0]) == 4


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
def test_losses_in_branches_are_sharded_like_their_batch(explicit):
    def branching(p, x, _):
        def gaussian():
            return losses.gaussian_negative_log_likelihood(x @ p["w"], x, p["s"]).mean()

        return lax.cond(x.size > 0, gaussian, lambda: losses.l2_loss(x @ p["w"]).mean())

    batch = arrays(w=(2, 2), s=(2,)), normal(4, 2), np.ones(4)
    whole = functools.partial(fisher_estimator(branching, "curvature_prop"), key=KEY)
    if explicit:
        with jax.set_mesh(jax.make_mesh((4,), ("i",), (AxisType.Explicit,))):
            actual = whole(batch[0], jax.device_put(batch[1], P("i")), None)
    else:
        estimate = fisher_estimator(branching, "curvature_prop", axis_name="i")
        actual = sharded(True, functools.partial(estimate, key=KEY), "i")(*batch)
    assert_close(dense(actual), dense(whole(*batch)))


def test_describe_needs_no_enclosing_map():
    loss = functools.partial(loss_fn, axis_name="i")
    table = describe(loss, PARAMS, TOKENS, MASK, axis_name="i")
    assert table.rows == describe(loss_fn, PARAMS, TOKENS, MASK).rows


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_factors_ask_accelerators_for_full_precision(platform):
    estimate = fisher_estimator(l2(lambda w, x: x @ w), "empirical")
    traced = jax.jit(estimate).trace(np.ones((3, 5), "float32"), np.ones((7, 3), "float32"))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    grams = [
        x for x in text.splitlines() if "dot_general" in x and x.endswith(("3x3xf32>", "5x5xf32>"))
    ]
    assert len(grams) == 2
    assert all("HIGHEST" in line for line in grams)
    assert "callback" not in text
