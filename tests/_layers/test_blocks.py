"""Each kind of block, in each spelling, against one built from dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcurv import fisher_estimator, identity_loss
from tests.dense_answers import (
    arrays,
    assert_close,
    blocks_of,
    dense_factors,
    gauss_newton,
    jacobian,
    l2,
    normal,
    within_blocks,
)

pytestmark = pytest.mark.usefixtures("x64")

X = normal(2, 3, 4)
IDS = np.array([[0, 3, 3], [4, 1, 0]])


def head(y):
    """Two outputs for each example, which mix all of its rows."""
    y = jnp.tanh(y).reshape(len(y), -1)
    return y @ normal(y.shape[1], 2)


def kronecker_answer(layer, params, x, groups=1, sharing="expand"):
    """`A ⊗ G` is the mean over rows of `Jᵀ G J`, for a row's Jacobian `J = aᵀ ⊗ I`.

    `layer` gives `(examples, *rows, outputs)`, with the outputs in `groups` separate blocks.
    """
    y = np.asarray(jax.jit(layer)(params, x))
    examples, outputs = len(y), y.shape[-1]
    j = jacobian(lambda params: layer(params, x), params)
    j = j.reshape(examples, -1, outputs, j.shape[-1])
    g = jacobian(head, y).reshape(-1, *j.shape[:3])
    if sharing == "reduce":
        j, g = j.mean(1, keepdims=True), g.sum(2, keepdims=True)
    group = np.arange(outputs) // (outputs // groups)
    factor = np.einsum("knro,knrp->op", g, g) * (group[:, None] == group)
    return np.einsum("nroi,op,nrpj->ij", j, factor, j, optimize=True) / examples / j.shape[1]


def check(layer, params, x, groups=1, sharing="expand"):
    loss_fn = l2(lambda params, x: head(layer(params, x)))
    actual = dense_factors(loss_fn, params, x, sharing=sharing, strict=True)
    assert_close(actual, kronecker_answer(layer, params, x, groups, sharing))


def over_time(step, x):
    return lax.scan(lambda _, x: (None, step(x)), None, x.swapaxes(0, 1))[1].swapaxes(0, 1)


def by_remat(f):
    return lambda p, x: jax.checkpoint(f)(p, x)


def affine(p, x):
    return x @ p["w"] + p["b"]


@jax.custom_vjp
def custom_product(x, w):
    return x @ w


custom_product.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, g: (g @ saved[1].T, jnp.einsum("...i,...o->io", saved[0], g)),
)

AFFINE = arrays(w=(4, 2), b=(2,))
DENSE = {
    "matmul": (affine, AFFINE),
    "bias_first": (lambda p, x: p["b"] + x @ p["w"], AFFINE),
    "flattened": (lambda p, x: (x.reshape(6, 4) @ p["w"]).reshape(2, 3, 2) + p["b"], AFFINE),
    "transposed": (lambda p, x: x @ p["w"].T + p["b"], arrays(w=(2, 4), b=(2,))),
    "per_example": (
        lambda p, x: jax.vmap(jax.vmap(lambda x: p["w"] @ x + p["b"]))(x),
        arrays(w=(2, 4), b=(2,)),
    ),
    "reshaped": (lambda p, x: x @ p["w"].reshape(4, 2), arrays(w=(8,))),
    "sliced": (lambda p, x: x @ p["w"][1:5, :2] + p["b"][1:], arrays(w=(6, 3), b=(3,))),
    "scaled": (lambda p, x: x @ (0.3 * p["w"] / 2) + p["b"], AFFINE),
    "heads_in": (
        lambda p, x: jnp.einsum("nthd,dho->nto", x.reshape(2, 3, 2, 2), p["w"]) + p["b"],
        arrays(w=(2, 2, 3), b=(3,)),
    ),
    "heads_out": (
        lambda p, x: (jnp.einsum("nti,hid->nthd", x, p["w"]) + p["b"]).reshape(2, 3, 6),
        arrays(w=(2, 4, 3), b=(2, 3)),
    ),
    "one_output": (lambda p, x: (x @ p["w"] + p["b"])[..., None], arrays(w=(4,), b=())),
    "scaled_column": (lambda p, x: x @ (0.3 * p["w"]), arrays(w=(4, 1))),
    "in_mapped_cond": (
        jax.vmap(
            lambda p, x: lax.cond(x.sum() < 99, affine, lambda p, x: x[:, :2], p, x), (None, 0)
        ),
        AFFINE,
    ),
    "used_twice": (lambda p, x: jnp.hstack([affine(p, x), affine(p, x**2)]), AFFINE),
    "once_without_bias": (lambda p, x: jnp.hstack([affine(p, x), x**2 @ p["w"]]), AFFINE),
    "in_scan": (lambda p, x: over_time(lambda x: affine(p, x), x), AFFINE),
    "in_scan_and_remat": (lambda p, x: over_time(lambda x: by_remat(affine)(p, x), x), AFFINE),
    "in_cond": (
        lambda p, x: lax.cond(x.sum() < 99, affine, lambda p, x: affine(p, x**2), p, x),
        AFFINE,
    ),
    "in_custom_vjp": (lambda p, x: custom_product(x, p["w"]), arrays(w=(4, 2))),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", DENSE)
def test_dense_block_in_any_spelling(name):
    check(*DENSE[name], X)


@pytest.mark.parametrize("name", ["flattened", "per_example", "used_twice", "in_scan"])
def test_reduce_averages_inputs_and_sums_cotangents(name):
    check(*DENSE[name], X, sharing="reduce")


STACKS = {
    "experts": (
        lambda p, x: (jnp.einsum("ntei,eio->nteo", x.reshape(2, 3, 2, 2), p["w"]) + p["b"]).reshape(
            2, 3, 6
        ),
        arrays(w=(2, 2, 3), b=(2, 3)),
    ),
    "concatenated": (
        lambda p, x: x @ jnp.hstack([p["u"], p["w"]]) + jnp.hstack([p["a"], p["b"]]),
        arrays(u=(4, 2), w=(4, 2), a=(2,), b=(2,)),
    ),
    "split": (
        lambda p, x: jnp.dstack([x**k @ w for k, w in enumerate(jnp.split(p["w"], 2, 1), 1)]),
        arrays(w=(4, 4)),
    ),
    "scanned_layers": (
        lambda p, x: jnp.dstack(list(lax.map(lambda p: affine(p, x), p))),
        arrays(w=(2, 4, 3), b=(2, 3)),
    ),
    "indexed_layers": (
        lambda p, x: jnp.dstack([x @ p["w"][i] + p["b"][i] for i in range(2)]),
        arrays(w=(2, 4, 3), b=(2, 3)),
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", STACKS)
def test_each_matrix_of_a_stack_has_its_own_factors(name):
    check(*STACKS[name], X, groups=2)


CONVOLUTIONS = {
    "1d": ((2, 6, 2), (3, 2, 2), ("NWC", "WIO", "NWC"), (2,), "SAME", {}),
    "channels_first": ((2, 2, 4, 3), (3, 2, 2, 2), ("NCHW", "OIHW", "NCHW"), (1, 2), "VALID", {}),
    "3d": ((2, 3, 2, 3, 1), (2, 1, 2, 1, 2), ("NHWDC", "HWDIO", "NHWDC"), (1, 1, 2), "SAME", {}),
    "odd_layout": ((4, 2, 3, 2), (2, 3, 2, 2), ("HCWN", "WOHI", "WNCH"), (1, 1), "VALID", {}),
    "dilated": ((2, 7, 2), (2, 2, 2), ("NWC", "WIO", "NWC"), (1,), [(2, -1)], {"rhs": (3,)}),
    "transposed": ((2, 3, 2), (3, 2, 2), ("NWC", "WIO", "NWC"), (1,), [(2, 1)], {"lhs": (2,)}),
    "grouped": ((2, 4, 4), (2, 2, 6), ("NWC", "WIO", "NWC"), (1,), "SAME", {"groups": 2}),
    "depthwise": ((2, 3, 4), (3, 1, 2), ("NCW", "OIW", "NCW"), (1,), "SAME", {"groups": 3}),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("name", "sharing"), [*((name, "expand") for name in CONVOLUTIONS), ("odd_layout", "reduce")]
)
def test_convolution_block(name, sharing):
    image, kernel, layout, strides, padding, extra = CONVOLUTIONS[name]
    groups = extra.get("groups", 1)

    def layer(p, x):
        y = lax.conv_general_dilated(
            x, p["w"], strides, padding, extra.get("lhs"), extra.get("rhs"), layout, groups
        )
        return jnp.moveaxis(y, [layout[2].index("N"), layout[2].index("C")], [0, -1]) + p["b"]

    params = arrays(w=kernel, b=(kernel[layout[1].index("O")],))
    check(layer, params, normal(*image), groups, sharing)


def test_flipped_transposed_convolution():
    def layer(p, x):
        return lax.conv_transpose(x, p["w"], (2,), "SAME", transpose_kernel=True)

    check(layer, arrays(w=(3, 2, 4)), X)


TABLES = {
    "index": (lambda p, ids: p["w"][ids], (5, 2)),
    "take": (lambda p, ids: jnp.take(p["w"], ids - 2, axis=0), (5, 2)),
    "one_feature": (lambda p, ids: p["w"][ids], (5, 1)),
    "columns": (lambda p, ids: jnp.moveaxis(p["w"][:, ids], 0, -1), (2, 5)),
    "per_token": (lambda p, ids: jax.vmap(jax.vmap(lambda i: p["w"][i]))(ids), (5, 2)),
    "scaled": (lambda p, ids: (3 * p["w"])[ids], (5, 2)),
    "in_scan": (lambda p, ids: over_time(lambda ids: p["w"][ids], ids), (5, 2)),
    "positions": (lambda p, ids: jnp.sin(ids)[..., None] + p["w"][1:4], (5, 2)),
    "positions_3d": (lambda p, ids: jnp.sin(ids)[..., None] + p["w"], (1, 3, 2)),
    "looked_up_positions": (lambda p, ids: ids[..., None] / 3 + p["w"][jnp.arange(3)], (5, 2)),
    "shifted_positions": (
        lambda p, ids: ids[..., None] / 3 + lax.dynamic_slice_in_dim(p["w"], ids[1, 1], 3),
        (5, 2),
    ),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", TABLES)
def test_embedding_block(name):
    layer, shape = TABLES[name]
    check(layer, arrays(w=shape), IDS)


def test_transposed_use_merges_by_traces():
    params, ids = arrays(w=(5, 3)), IDS[0]

    def model(p, ids):
        return jnp.tanh(p["w"][ids]) @ p["w"].T

    w = params["w"]
    h = np.tanh(w[ids])
    looked_up = np.diag(np.bincount(ids, minlength=5) / 3), w.T @ w * ((1 - h**2).T @ (1 - h**2))
    projected = 3 * np.eye(5), h.T @ h / 3
    pairs = looked_up, projected
    a, g = sum(a * np.trace(g) for a, g in pairs), sum(g * np.trace(a) for a, g in pairs)
    assert_close(dense_factors(l2(model), params, ids, strict=True), np.kron(a, g) / np.trace(a))


def standardize(x):
    return jax.nn.standardize(x, -1)


ELEMENTWISE = {
    "scale_and_shift": (lambda p, x: standardize(x) * p["s"] + p["b"], arrays(s=(4,), b=(4,))),
    "one_plus_scale": (lambda p, x: x * (1 + p["s"]), arrays(s=(4,))),
    "scale_in_multiplier": (lambda p, x: x * (x.std(-1, keepdims=True) * p["s"]), arrays(s=(4,))),
    "temperature": (lambda p, x: x / jnp.exp(p["s"]), arrays(s=())),
    "used_twice": (lambda p, x: jnp.sin(x * p["s"]) - p["s"], arrays(s=(4,))),
    "slope": (lambda p, x: jnp.where(x > 0, x, p["s"] * x), arrays(s=(1,))),
    "in_scan": (lambda p, x: over_time(lambda x: x * p["s"], x), arrays(s=(4,))),
    "scanned_layers": (
        lambda p, x: lax.scan(lambda x, s: (jnp.sin(x * s), None), x, p["s"])[0],
        arrays(s=(2, 4)),
    ),
    "initial_state": (
        lambda p, x: lax.scan(
            lambda h, x: (jnp.sin(h + x), None), jnp.broadcast_to(p["h"], (2, 4)), x.swapaxes(0, 1)
        )[0],
        arrays(h=(4,)),
    ),
    "class_token": (
        lambda p, x: jnp.hstack([jnp.tile(p["c"], (2, 1, 1)), x]),
        arrays(c=(1, 1, 4)),
    ),
    "per_example": (
        lambda p, x: jax.vmap(jax.vmap(lambda x: x * p["s"] + p["b"]))(x),
        arrays(s=(4,), b=(4,)),
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_parameters_get_the_exact_diagonal(name):
    layer, params = ELEMENTWISE[name]

    def model(p, x):
        return head(layer(p, x))

    expected = np.diag(np.diag(gauss_newton(model, params, X)))
    assert_close(dense_factors(l2(model), params, X, strict=True), expected)


FALLBACKS = {
    "sin": (lambda p, x: x @ jnp.sin(p["w"]), "passes through `sin`"),
    "weight_norm": (lambda p, x: x @ (p["w"] / jnp.linalg.norm(p["w"])), "passes through `mul`"),
    "also_diagonal": (lambda p, x: x @ p["w"] * jnp.sin(p["w"]).sum(0), "also passes through"),
    "two_splits": (
        lambda p, x: (x @ p["w"])[..., :2] @ p["w"].reshape(2, 8),
        "split it into inputs and outputs differently",
    ),
    "picked_entries": (lambda p, x: x * p["w"][IDS % 4, 1][..., None], "other than rows"),
    "picked_experts": (
        lambda p, x: jnp.einsum("nti,ntio->nto", x, jnp.sin(p["w"][IDS % 2])),
        "picked from it, and then pass through `sin`",
    ),
    "solve": (lambda p, x: x @ jnp.linalg.inv(p["w"] + 3 * np.eye(4)), "passes through"),
    "carried": (
        lambda p, x: lax.scan(lambda c, _: ((c[0].T, c[1] @ c[0]), None), (p["w"], x), length=2)[0][
            1
        ],
        "scan",
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", FALLBACKS)
def test_fallback_has_the_exact_diagonal_a_reason_and_a_strict_error(name):
    layer, reason = FALLBACKS[name]
    params = arrays(w=(2, 4, 2) if name == "picked_experts" else (4, 4))

    def model(p, x):
        return head(layer(p, x))

    row = blocks_of(l2(model), params, X)["w"]
    assert row["block"] == "diagonal"
    assert reason in row["reason"]
    expected = np.diag(np.diag(gauss_newton(model, params, X)))
    assert_close(dense_factors(l2(model), params, X), expected)
    with pytest.raises(ValueError, match=f"(?s)strict=True.*w: .*{reason}"):
        dense_factors(l2(model), params, X, strict=True)


ONE_ROW = {
    "lora": (lambda p, x: x @ p["w"] + 0.5 * (x @ p["a"]) @ p["b"], ["w", "a", "b"]),
    "merged_lora": (lambda p, x: x @ (p["w"] + 0.5 * p["a"] @ p["b"]), ["w", "a", "b"]),
    "merged_lora_transposed": (
        lambda p, x: (p["w"].T + 0.5 * (p["b"].T @ p["a"].T)) @ x,
        ["w", "a", "b"],
    ),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ONE_ROW)
def test_adapters_are_exact_for_one_example(name):
    (layer, groups), params, x = ONE_ROW[name], arrays(w=(4, 3), a=(4, 2), b=(2, 3)), X[:1, 0]

    def model(p, x):
        return head(jax.vmap(layer, (None, 0))(p, x))

    expected = gauss_newton(model, params, x) * within_blocks(params, *groups)
    assert_close(dense_factors(l2(model), params, x, strict=True), expected)


def test_merged_adapters_of_scanned_layers_have_the_factors_of_unmerged_ones():
    params = arrays(w=(2, 4, 4), a=(2, 4, 2), b=(2, 2, 4))

    def factors(layer):
        def model(p, x):
            return head(lax.scan(lambda x, p: (jnp.tanh(layer(p, x)), None), x, p)[0])

        wrt = {"w": False, "a": True, "b": True}
        return dense_factors(l2(model), params, X, mode="empirical", wrt=wrt, strict=True)

    assert_close(factors(ONE_ROW["merged_lora"][0]), factors(ONE_ROW["lora"][0]))


def test_rows_that_examples_share_keep_their_scale_in_the_empirical_mode():
    params, x = arrays(queries=(64, 2), w=(2, 4)), np.ones((64, 4))

    def loss_fn(p):
        queries = jnp.sin(p["queries"]) @ p["w"]
        return identity_loss(jnp.einsum("qi,ni->nq", queries, x), "sum")

    assert "add noise" in blocks_of(loss_fn, params)["w"]["reason"]
    # 64 examples and 64 rows each send ones. Without signs, G would be 64 times as large.
    g = fisher_estimator(loss_fn, "empirical")(params).factors.kronecker("w")[1]
    assert np.all(g < 4 * 64 * 64)


def test_learned_queries_are_inputs_of_their_projection():
    params = arrays(queries=(3, 2), w=(2, 4), b=(4,))

    def model(p, x):
        queries = (p["queries"] @ p["w"] + p["b"]).reshape(3, 2, 2)
        return jnp.einsum("qhd,nthd->nhqt", queries, x.reshape(2, 3, 2, 2))

    assert blocks_of(l2(model), params, X)["b"]["block"] == "Kronecker, in w"


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_bias_joins_its_weight_only_if_both_are_selected(sharing):
    def model(p, x):
        return head(affine(p, x))

    x = X[:1, 0]
    full = gauss_newton(model, AFFINE, x)
    for name, expected in [("w", full[2:, 2:]), ("b", np.diag(np.diag(full[:2, :2])))]:
        wrt = {key: key == name for key in AFFINE}
        padding = [(2, 0) if name == "w" else (0, 8)] * 2
        actual = dense_factors(l2(model), AFFINE, x, wrt=wrt, sharing=sharing)
        assert_close(actual, np.pad(expected, padding))


def test_bias_stays_apart_where_the_product_has_another_use():
    def model(p, x):
        y = x @ p["w"]
        return head(jnp.sin(y + p["b"]) * y)

    expected = gauss_newton(model, AFFINE, X[:1, 0]) * within_blocks(AFFINE, "w")
    assert_close(dense_factors(l2(model), AFFINE, X[:1, 0]), expected)


def test_factor_over_the_cap_is_its_own_diagonal():
    layer, params = DENSE["matmul"]
    loss_fn = l2(lambda p, x: head(layer(p, x)))
    inputs = np.r_[4, 4, np.repeat(np.arange(4), 2)]
    expected = kronecker_answer(layer, params, X) * (inputs[:, None] == inputs)
    assert_close(dense_factors(loss_fn, params, X, max_factor_size=4), expected)
