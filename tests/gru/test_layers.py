import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxcurv
from jaxcurv import gru


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def like(tree, seed=0, dtype=float):
    leaves, structure = jax.tree.flatten(tree)
    draws = [normal(*x.shape, seed=(seed, i)) / 2 for i, x in enumerate(leaves)]
    return structure.unflatten(x.astype(dtype) for x in draws)


def weights(inputs=2, hidden=3, num_layers=1, bidirectional=False, dtype=float):
    init = lambda: gru.init(jax.random.key(0), inputs, hidden, num_layers, bidirectional)  # noqa: E731
    return like(jax.eval_shape(init), dtype=dtype)


def assert_close(actual, desired, tolerance=1e-9):
    jax.tree.map(lambda a, b: assert_allclose(a, b, tolerance, tolerance), actual, desired)


def textbook(params, xs, h0, lengths=None, xp=np):
    """PyTorch's equations, unrolled."""
    batch, time, _ = xs.shape
    lengths = np.full(batch, time) if lengths is None else lengths
    xs, finals = [xs[:, t] for t in range(time)], []
    for layer in params:
        outputs = [[] for _ in xs]
        for name, w in sorted(layer.items()):
            h = h0[len(finals)]
            for t in range(time)[:: 1 if name == "forward" else -1]:
                xr, xz, xn = xp.split(xs[t] @ w["w_ih"] + w["b_ih"], 3, -1)
                hr, hz, hn = xp.split(h @ w["w_hh"] + w["b_hh"], 3, -1)
                r, z = 1 / (1 + xp.exp(-xr - hr)), 1 / (1 + xp.exp(-xz - hz))
                live = (t < lengths)[:, None]
                h = xp.where(live, (1 - z) * xp.tanh(xn + r * hn) + z * h, h)
                outputs[t].append(h * live)
            finals.append(h)
        xs = [xp.concatenate(y, -1) for y in outputs]
    return xp.stack(xs, 1), xp.stack(finals)


def dot(a, b):
    return sum(jax.tree.leaves(jax.tree.map(np.vdot, *jax.device_get((a, b)))))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "remat", "devices"), [("gru", True, 8), ("gru_bidirectional", False, 1)]
)
def test_values_and_gradients_match_pytorch(x64, reference, monkeypatch, name, remat, devices):
    # A lone device takes its own path, which a trace cached for eight would hide.
    monkeypatch.setattr(jax, "device_count", lambda: devices)
    gru.layers._layers.clear_cache()
    data = reference(name)
    params, grads = (
        gru.from_torch({k.split("/")[1]: x for k, x in data.items() if k.startswith(f"{group}/")})
        for group in ("params", "grads")
    )
    xs, h0, lengths = data["xs"], data["h0"], data["lengths"]
    assert_close(gru.apply(params, xs, h0, lengths, remat=remat), (data["ys"], data["h"]))
    cotangents = data["ys_cotangent"], data["h_cotangent"]
    actual = jax.jit(lambda: gru.backward(params, xs, h0, *cotangents, lengths, remat=remat))()
    assert_close(actual, (grads, data["xs_grad"], data["h0_grad"]))


# Large batches make short chunks, so these cover one chunk, many, and a padded last one.
@pytest.mark.slow
@example(170, 7, False, False, False)
@example(170, 7, True, True, True)
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([100, 1, 170, 600]), st.sampled_from([7, 1, 6, 11]), *[st.booleans()] * 3)
def test_both_modes_match_complex_step_derivatives(batch, time, ragged, bidirectional, remat):
    with jax.enable_x64():
        h0 = normal(1 + bidirectional, batch, 3)
        args = weights(bidirectional=bidirectional), normal(batch, time, 2), h0
        lengths = np.arange(batch) % (time + 1) if ragged else None
        v = like(args, 1)
        shifted = textbook(*jax.tree.map(lambda x, d: x + 1e-30j * d, args, v), lengths)
        tangents, u = tuple(y.imag / 1e-30 for y in shifted), like(shifted, 2)

        @jax.jit
        def run(args):
            pushed = jax.jvp(lambda a: gru.apply(*a, lengths, remat=remat), (args,), (v,))
            pulled = gru.backward(*args, *u, lengths, remat=remat)
            return gru.apply(*args, lengths, remat=remat), pushed, pulled

        values, pushed, pulled = run(args)
        assert_close(values, pushed[0])
        assert_close(pushed, (tuple(y.real for y in shifted), tangents))
        assert_close(dot(pulled, v), dot(u, tangents))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("product", "remat"), [(jaxcurv.Rop, False), (jaxcurv.Lop, True)])
def test_hessian_products_match_differences_of_gradients(x64, product, remat):
    args, lengths = (weights(), normal(170, 5, 2), normal(1, 170, 3)), np.arange(170) % 6
    v = like(args, 1)

    def loss(args):
        ys, h = gru.apply(*args, lengths, remat=remat)
        return jnp.sum(ys**3) / 9 + jnp.sum(h**2) / 9

    grad = jax.jit(jax.grad(loss))
    after, before = (
        grad(jax.tree.map(lambda x, d, e=e: x + e * d, args, v)) for e in (1e-6, -1e-6)
    )
    expected = jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / 2e-6, after, before)
    assert_close(jax.jit(product, static_argnums=0)(grad, args, v), expected, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "num_layers", "bidirectional", "remat"),
    [
        ({"mode": "empirical"}, 2, False, False),
        ({"mode": "exact", "sharing": "reduce"}, 1, True, False),
        ({"mode": "empirical"}, 1, False, True),
    ],
)
def test_kronecker_factors_equal_those_of_an_unrolled_gru(
    x64, options, num_layers, bidirectional, remat
):
    params = {"embed": normal(2, 2), "gru": weights(2, 2, num_layers, bidirectional)}
    xs, lengths = normal(4, 3, 2), np.array([3, 1, 2, 3])
    h0 = normal(num_layers * (1 + bidirectional), 4, 2)

    def factors(apply):
        def loss_fn(params, xs):
            ys, _ = apply(params["gru"], xs @ params["embed"])
            return jaxcurv.losses.squared_error(ys.sum(1), jnp.ones((4, ys.shape[2]))).mean()

        estimate = jaxcurv.fisher_estimator(loss_fn, **options)
        return np.asarray(jax.jit(lambda: estimate(params, xs).factors.to_dense())())

    actual = factors(lambda p, xs: gru.apply(p, xs, h0, lengths, remat=remat))
    assert_close(actual, factors(lambda p, xs: textbook(p, xs, h0, lengths, jnp)))
    # After the embedding come b_hh, b_ih, w_hh and w_ih. Each bias shares its weight's block.
    b_hh, b_ih, w_hh, w_ih = slice(4, 10), slice(10, 16), slice(16, 28), slice(28, 40)
    assert actual[b_hh, w_hh].all()
    assert actual[b_ih, w_ih].all()
    assert not actual[w_hh, w_ih].any()


def test_vmap_over_models_gives_each_its_own_gradient(x64):
    models = [(like(weights(), i), normal(2, 4, 2, seed=i), np.array([4, i])) for i in (1, 2)]
    backward = jax.jit(lambda p, xs, n: gru.backward(p, xs, None, np.ones((2, 4, 3)), None, n))
    mapped = jax.jit(jax.vmap(backward))(*jax.tree.map(lambda *x: np.stack(x), *models))
    assert_close(mapped, jax.tree.map(lambda *x: np.stack(x), *(backward(*m) for m in models)))


def test_the_cell_takes_one_step_for_any_leading_axes(x64):
    params, x, h = weights(), normal(4, 2), normal(4, 3)
    expected = textbook(params, x[:, None], h[None])[1][0]
    for shape in (4,), (2, 2):
        new = jax.jit(gru.cell)(params[0]["forward"], x.reshape(*shape, 2), h.reshape(*shape, 3))
        assert_close(new, expected.reshape(*shape, 3))
    with pytest.raises(ValueError, match=r"h has shape \(3,\), not \(4, 3\)"):
        gru.cell(params[0]["forward"], x, h[0])


def test_padding_may_hold_nan_and_an_empty_sequence_keeps_its_state_exactly():
    params, xs, h0 = weights(bidirectional=True), normal(3, 4, 2), normal(2, 3, 3)
    lengths = np.array([4, 2, 0])

    @jax.jit
    def run(xs, lengths):
        ys, h = gru.apply(params, xs, h0, lengths)
        return ys, h, gru.backward(params, xs, h0, ys + 1, h, lengths)

    padded = np.where(np.arange(4)[:, None] < lengths[:, None, None], xs, np.nan)
    ys, h, grads = jax.device_get(run(padded, lengths))
    jax.tree.map(assert_array_equal, (ys, h, grads), run(xs, lengths))
    assert_array_equal(h[:, 2], h0[:, 2].astype("float32"))
    assert not ys[1, 2:].any()
    assert not grads[1][1, 2:].any()
    ys, h, _ = jax.device_get(run(xs, np.array([5, 2, -1])))
    for result in ys, h.swapaxes(0, 1):
        assert np.isnan(result[::2]).all()
        assert np.isfinite(result[1]).all()


@pytest.mark.parametrize(("batch", "time"), [(0, 4), (2, 0)])
def test_empty_inputs_give_zero_gradients_and_pass_the_state_on(batch, time):
    xs, h0 = normal(batch, time, 2), np.ones((1, batch, 3))
    grads, xs_grad, h0_grad = jax.jit(gru.backward)(weights(), xs, h0, None, 2 * h0)
    assert not any(np.any(x) for x in jax.tree.leaves(grads))
    assert xs_grad.shape == xs.shape
    assert_array_equal(h0_grad, 2 * h0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 2**-8)])
def test_long_sequences_lose_only_the_rounding_of_their_dtype(dtype, tolerance):
    args = like((weights(), normal(4, 400, 2), normal(1, 4, 3)), dtype=dtype)
    args[0][0]["forward"]["b_hh"][3:6] = 5  # A slow state, whose steps bfloat16 would round away.
    wide = jax.tree.map(np.float64, args)
    ys, grads = jax.jit(
        lambda *a: (gru.apply(*a)[0], gru.backward(*a, np.ones((4, 400, 3)), None))
    )(*args)
    assert {x.dtype for x in jax.tree.leaves((ys, grads))} == {np.dtype(dtype)}
    assert_close(np.float64(ys), textbook(*wide)[0], tolerance)
    wide[0][0]["forward"]["b_ih"] = wide[0][0]["forward"]["b_ih"] + 1e-30j * (np.arange(9) == 7)
    expected = textbook(*wide)[0].sum().imag / 1e-30
    assert_close(np.float64(grads[0][0]["forward"]["b_ih"])[7], expected, tolerance)


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["shard_map", AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_matches_one_device_and_is_never_gathered(kind):
    params, xs, lengths = weights(), normal(8, 5, 2), np.arange(8) % 6

    def grad(params, xs, lengths):
        grads = jax.grad(lambda p: jnp.sum(gru.apply(p, xs, None, lengths)[0] ** 2))(params)
        return grads, gru.apply(params, xs, None, lengths)[0]

    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto if kind == "shard_map" else kind,))
    sharded = grad
    if kind == "shard_map":
        specs = {"in_specs": (P(), P("i"), P("i")), "out_specs": (P(), P("i"))}
        sharded = jax.shard_map(grad, mesh=mesh, **specs)
    with jax.set_mesh(mesh):
        args = params, *jax.device_put((xs, lengths), NamedSharding(mesh, P("i")))
        compiled = jax.jit(sharded).lower(*args).compile()
        actual = compiled(*args)
    assert "all-gather" not in compiled.as_text()
    assert_close(actual, jax.jit(grad)(params, xs, lengths), 1e-5)


def test_the_program_lowers_for_accelerators_and_does_not_grow_with_length():
    def code(time):
        xs, ys = normal(64, time, 2), normal(64, time, 3)
        backward = jax.jit(lambda *a: gru.backward(a[0], a[1], None, a[2], None))
        return jax.export.export(backward, platforms=("cuda", "tpu"))(
            weights(), xs, ys
        ).mlir_module()

    short, long = code(40), code(400)
    assert "callback" not in long
    assert short.count("stablehlo.") == long.count("stablehlo.")


def test_the_backward_pass_stores_five_arrays_a_layer_or_one_with_remat():
    def stored(remat):
        run = lambda p, xs: jax.vjp(lambda p, xs: gru.apply(p, xs, remat=remat), p, xs)[1]  # noqa: E731
        saved = jax.tree.leaves(jax.eval_shape(run, weights(1, 32), normal(4, 1024, 1)))
        return sum(x.size for x in saved) / (4 * 1024 * 32)

    assert stored(False) == pytest.approx(5, abs=0.2)
    assert stored(True) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"xs": normal(4, 2)}, ValueError, r"xs has shape \(4, 2\).*\(batch, time, 2\)"),
        ({"xs": normal(2, 4, 5)}, ValueError, "xs has shape"),
        ({"xs": np.ones((2, 4, 2), int)}, TypeError, "xs is int32"),
        ({"xs": 1j * normal(2, 4, 2)}, TypeError, "promote to complex64"),
        ({"h0": normal(2, 3)}, ValueError, r"h0 has shape \(2, 3\), not \(1, 2, 3\)"),
        ({"lengths": [4]}, ValueError, "lengths has shape"),
        ({"lengths": [4.0, 2.0]}, TypeError, "Pass integers"),
        ({"lengths": [4, 5]}, ValueError, "lengths holds 5, but xs has 4"),
        ({"lengths": np.array([-1, 2])}, ValueError, "lengths holds -1"),
        ({"ys_cotangent": normal(2, 4, 1)}, ValueError, "ys_cotangent has shape"),
        ({"h_cotangent": normal(2, 3)}, ValueError, "h_cotangent has shape"),
        ({"params": {}}, ValueError, "params is not a list of layers"),
        ({"params": weights() * 2}, ValueError, r"1/forward/w_ih has shape \(2, 9\), not \(3, 9\)"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = {"params": weights(), "xs": normal(2, 4, 2), "h0": None}
    arguments |= {"ys_cotangent": None, "h_cotangent": None}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: gru.backward(**arguments | change))


def test_inference_compiles_to_one_loop_with_no_copy_of_the_outputs():
    lowered = jax.jit(gru.apply).lower(weights(1, 16), normal(4, 1000, 1))
    compiled = lowered.compile({"xla_backend_optimization_level": 1})
    assert compiled.as_text().count(" while(") == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 1000 * 16


@pytest.mark.parametrize("symbols", ["b, 3", "b, t"])
def test_exports_with_a_symbolic_batch_and_length(symbols):
    params, xs = weights(bidirectional=True, dtype="float32"), normal(2, 3, 2).astype("float32")
    lengths = np.array([3, 1], "int32")

    def both(xs, lengths):
        ys, pull = jax.vjp(lambda xs: gru.apply(params, xs, lengths=lengths)[0], xs)
        return gru.apply(params, xs, lengths=lengths), pull(ys)

    batch, time = jax.export.symbolic_shape(symbols)
    specs = (
        jax.ShapeDtypeStruct((batch, time, 2), "float32"),
        jax.ShapeDtypeStruct((batch,), "int32"),
    )
    with jax.numpy_rank_promotion("raise"):
        results, (gradient,) = jax.export.export(jax.jit(both))(*specs).call(xs, lengths)

    def answer(xs):
        return textbook(params, xs, np.zeros((2, 2, 3)), lengths)

    assert_close(results, answer(xs), 1e-5)
    step = 1e-4 * normal(2, 3, 2, seed=1)
    slope = (np.sum(answer(xs + step)[0] ** 2) - np.sum(answer(xs - step)[0] ** 2)) / 4
    assert_allclose(np.vdot(gradient, step), slope, rtol=1e-3)
