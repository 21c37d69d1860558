"""Whole models: the zoo, the four frameworks, and random compositions of layers and wrappers."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jaxcurv
from tests.dense_answers import (
    arrays,
    assert_close,
    blocks_of,
    dense_factors,
    gauss_newton,
    l2,
    normal,
)
from tests.optional import import_nnx
from tests.zoo import ZOO

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ZOO)
def test_every_weight_in_the_zoo_has_a_kronecker_block_at_any_batch_size(name):
    with jax.enable_x64(False):
        loss_fn, params, args = ZOO[name]()
        rows = blocks_of(loss_fn, params, *args, strict=True, allow_unused=False)
        one = [x[:1, :1] if x.dtype == np.int32 and x.ndim == 2 else x[:1] for x in args]
        assert blocks_of(loss_fn, params, *one) == rows
    for parameter, row in rows.items():
        is_norm = "Norm" in parameter or parameter.startswith("2/")
        assert row["block"].startswith("diagonal" if is_norm else "Kronecker"), row
        assert not row["reason"]


def blocks(loss_fn, params, *args, **options):
    estimate = jaxcurv.fisher_estimator(loss_fn, "empirical", strict=True, **options)
    return estimate(params, *args).factors.blocks


P = arrays(table=(5, 2), filters=(2, 2, 3), shift=(3,), scale=(3,), w=(9, 2), b=(2,))
TOKENS = np.array([[0, 1, 4, 1], [2, 2, 0, 3], [1, 3, 3, 3]])


def plain():
    def model(p, tokens):
        x = p["table"][tokens]
        x = jnp.dstack([x[:, :-1], x[:, 1:]]) @ p["filters"].reshape(4, 3) + p["shift"]
        x *= lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-3) * p["scale"]
        return x.reshape(-1, 9) @ p["w"] + p["b"]

    return model, P, ["table", "filters", "scale", "w"]


LINEN = {
    "layers_0": {"embedding": P["table"]},
    "layers_1": {"kernel": P["filters"], "bias": P["shift"]},
    "layers_2": {"scale": P["scale"]},
    "layers_4": {"kernel": P["w"], "bias": P["b"]},
}


def linen():
    model = nn.Sequential(
        [
            nn.Embed(5, 2),
            nn.Conv(3, (2,), padding="VALID"),
            nn.RMSNorm(1e-3),
            lambda x: x.reshape(-1, 9),
            nn.Dense(2),
        ]
    )
    names = ["layers_0/embedding", "layers_1/kernel", "layers_2/scale", "layers_4/kernel"]
    return lambda p, x: model.apply({"params": p}, x), LINEN, names


def flax_nnx():
    nnx = import_nnx()

    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Embed(5, 2, dtype=float, rngs=rngs),
            nnx.Conv(2, 3, (2,), padding="VALID", rngs=rngs),
            nnx.RMSNorm(3, epsilon=1e-3, rngs=rngs),
            lambda x: x.reshape(-1, 9),
            nnx.Linear(9, 2, rngs=rngs),
        )

    graph, state = nnx.split(nnx.eval_shape(build))
    state = jax.tree.structure(state).unflatten(jax.tree.leaves(LINEN))
    names = ["layers/0/embedding", "layers/1/kernel", "layers/2/scale", "layers/4/kernel"]
    return lambda p, x: nnx.merge(graph, p)(x), state, names


def haiku():
    @hk.transform
    def model(tokens):
        x = hk.Conv1D(3, 2, padding="VALID")(hk.Embed(5, 2)(tokens))
        return hk.Linear(2)(hk.RMSNorm(-1, 1e-3)(x).reshape(-1, 9))

    params = {
        "embed": {"embeddings": P["table"]},
        "conv1_d": {"w": P["filters"], "b": P["shift"]},
        "rms_norm": {"scale": P["scale"]},
        "linear": {"w": P["w"], "b": P["b"]},
    }
    names = ["embed/embeddings", "conv1_d/w", "rms_norm/scale", "linear/w"]
    return lambda p, x: model.apply(p, None, x), params, names


def equinox():
    def build(key):
        return [
            eqx.nn.Embedding(5, 2, key=key),
            eqx.nn.Conv1d(2, 3, 2, key=key),
            eqx.nn.RMSNorm(3, 1e-3, use_bias=False),
            eqx.nn.Linear(9, 2, key=key),
        ]

    def model(layers, tokens):
        embed, conv, norm, head = layers
        return head(jax.vmap(norm)(conv(jax.vmap(embed)(tokens).T).T).ravel())

    leaves = [P["table"], P["filters"].T, P["shift"][:, None], P["scale"], P["w"].T, P["b"]]
    layers = jax.tree.structure(jax.eval_shape(build, jax.random.key(0))).unflatten(leaves)
    return jax.vmap(model, (None, 0)), layers, [f"{i}/weight" for i in range(4)]


@functools.cache
def framework_blocks(framework):
    model, params, names = framework()
    found = blocks(l2(model), params, TOKENS)
    return [found[name] for name in names]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("framework", [linen, flax_nnx, haiku, equinox])
def test_every_framework_gives_the_same_factors(framework):
    actual = jax.tree.map(np.asarray, framework_blocks(framework))
    if framework is equinox:
        # Its filters have the channels before the window.
        actual[1]["a"] = actual[1]["a"][0][np.ix_(*[[0, 2, 1, 3, 4]] * 2)]
    assert_close(actual, framework_blocks(plain))


def unrolled(step, carry, xs):
    ys = []
    for i in range(len(jax.tree.leaves(xs)[0])):
        carry, y = step(carry, jax.tree.map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return carry, jnp.stack(ys)


def deep_recurrent(scan, p, xs):
    def layer(xs, p):
        def step(h, x):
            h = jnp.tanh(x @ p["u"] + h @ p["w"] + p["b"]) * p["s"]
            return h, h

        ys = scan(step, jnp.ones_like(xs[0]), xs)[1]
        return ys, ys[-1]

    return scan(layer, xs.swapaxes(0, 1), p)[1].swapaxes(0, 1)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_scanned_and_unrolled_models_give_the_same_factors(sharing):
    params, xs = arrays(u=(2, 3, 3), w=(2, 3, 3), b=(2, 3), s=(2, 3)), normal(2, 3, 3)

    def dense(scan):
        loss_fn = l2(functools.partial(deep_recurrent, scan))
        return dense_factors(loss_fn, params, xs, mode="empirical", sharing=sharing, strict=True)

    expected = dense(unrolled)
    assert_close(dense(lax.scan), expected)
    assert_close(dense(lambda f, *a: lax.scan(jax.jit(jax.checkpoint(f)), *a)), expected)


def test_program_does_not_grow_with_a_scan_and_grows_linearly_with_depth():
    def size(scan, depth, length):
        params = arrays(u=(depth, 3, 3), w=(depth, 3, 3), b=(depth, 3), s=(depth, 3))
        estimate = jaxcurv.fisher_estimator(
            l2(functools.partial(deep_recurrent, scan)), "empirical"
        )
        return str(jax.make_jaxpr(estimate)(params, np.ones((2, length, 3)))).count(" = ")

    assert size(lax.scan, 2, 2) == size(lax.scan, 50, 500)
    assert size(unrolled, 8, 1) <= 4.4 * size(unrolled, 2, 1)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=False)(x))


def test_factors_see_the_dropout_mask_of_the_loss_and_state_comes_back():
    x, key = normal(6, 2), jax.random.key(1)
    variables = jax.jit(Noisy().init)(key, x)

    def loss_fn(params, key):
        y, state = Noisy().apply(
            variables | {"params": params}, x, rngs={"dropout": key}, mutable="batch_stats"
        )
        return jaxcurv.losses.l2_loss(y).sum(), (y, state)

    params = variables["params"]
    out = jaxcurv.fisher_estimator(loss_fn, "empirical", has_aux=True)(params, key)
    y, state = jax.jit(loss_fn)(params, key)[1]
    assert_close(out.aux[1], state, 1e-6)
    assert_close(out.factors.blocks["Dense_1/kernel"]["g"], y.T @ y, 1e-6)


@pytest.mark.slow
def test_nnx_model_with_mutable_state_and_equinox_model_with_functions_as_leaves():
    nnx = import_nnx()

    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        return nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))

    graph, params, rest = nnx.split(nnx.jit(build)(), nnx.Param, ...)
    loss_fn = l2(lambda p, rest, x: nnx.merge(graph, p, rest, copy=True)(x))
    assert len(blocks(loss_fn, params, rest, normal(6, 2).astype("float32"))) == 3

    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    out = jaxcurv.fisher_estimator(l2(lambda m, x: jax.vmap(m)(x)), "exact")(model, normal(6, 2))
    assert list(out.factors.blocks) == ["layers/0/weight", "layers/1/weight"]
    assert (out.factors @ out.grads).activation is model.activation


@jax.custom_vjp
def softsign(x):
    return x / (1 + jnp.abs(x))


softsign.defvjp(lambda x: (softsign(x), x), lambda x, g: (g / (1 + jnp.abs(x)) ** 2,))

LAYERS = {
    "dense": (lambda p, x: x @ p["w"] + p["b"], {"w": (2, 2), "b": (2,)}),
    "transposed": (lambda p, x: (p["w"] @ x.T).T - p["b"], {"w": (2, 2), "b": (2,)}),
    "residual": (lambda p, x: x @ p["w"] + x + p["b"], {"w": (2, 2), "b": (2,)}),
    "scaled": (lambda p, x: x @ p["w"] * p["s"] + p["b"], {"w": (2, 2), "s": (), "b": (2,)}),
    "scalar_bias": (lambda p, x: x @ p["w"] + p["b"], {"w": (2, 2), "b": ()}),
    "flipped_bias": (lambda p, x: (x @ p["w"])[:, ::-1] + p["b"], {"w": (2, 2), "b": (2,)}),
    "gated": (
        lambda p, x: jnp.multiply(*jnp.split(x @ p["w"] + p["b"], 2, 1)),
        {"w": (2, 4), "b": (4,)},
    ),
    "fused": (
        lambda p, x: jnp.hstack([x, x**2]) @ jnp.vstack([p["u"], p["w"]]) + p["b"],
        {"u": (2, 2), "w": (2, 2), "b": (2,)},
    ),
    "conv": (lambda p, x: lax.conv(x[:, None], p["w"], (1,), "VALID")[..., 0], {"w": (2, 1, 2)}),
    "norm": (lambda p, x: jax.nn.softmax(x) * p["s"] + p["b"], {"s": (2,), "b": (2,)}),
    "nonlinear_weight": (lambda p, x: x @ jnp.exp(p["w"]), {"w": (2, 2)}),
    "custom_activation": (lambda p, x: softsign(x + p["b"]), {"b": (2,)}),
}


def with_custom_jvp(f):
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(functools.partial(jax.jvp, f))
    return wrapped


def with_custom_vjp(f):
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda *args: (f(*args), args), lambda args, g: jax.vjp(f, *args)[1](g))
    return wrapped


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda p, x: lax.cond(x.sum() < 99, f, lambda p, x: x, p, x),
    "scan": lambda f: lambda p, x: lax.scan(lambda x, _: (f(p, x), None), x, length=1)[0],
    "map": lambda f: lambda p, x: lax.map(lambda p: f(p, x), jax.tree.map(lambda x: x[None], p))[0],
    "vmap": lambda f: lambda p, x: jax.vmap(lambda x: f(p, x[None])[0])(x),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
}
STAGES = st.tuples(
    st.sampled_from(list(LAYERS)), st.lists(st.sampled_from(list(WRAPPERS)), max_size=2)
)


@pytest.mark.slow
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.lists(STAGES, min_size=2, max_size=3), st.sampled_from([1, 2, 3]))
def test_no_block_of_a_random_model_is_silently_wrong(stages, examples):
    params = [arrays(**LAYERS[name][1]) for name, _ in stages]
    x = normal(examples, 2)

    def model(params, x):
        for p, (name, wrappers) in zip(params, stages, strict=True):
            layer = functools.reduce(lambda f, w: WRAPPERS[w](f), wrappers, LAYERS[name][0])
            x = jnp.tanh(layer(p, x))
        return x

    # With equal inputs K-FAC is exact, and weights that differ tell the examples apart.
    def weighted(params):
        return model(params, x[:1].repeat(examples, 0)) * x

    actual, expected = dense_factors(l2(weighted), params), gauss_newton(weighted, params)
    assert_close(actual, expected * ((actual != 0) | np.eye(len(actual), dtype=bool)))
    for name, row in blocks_of(l2(weighted), params).items():
        assert name[-1] not in "uw" or "Kronecker" in row["block"] or row["reason"]
