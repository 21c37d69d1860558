"""Every entry point gives the dense answer on every architecture, as the manual says."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv._tracing import derivatives
from jaxcurv._tracing.linearity import has_custom_vjp
from tests import architectures
from tests.architectures import ARCHITECTURES
from tests.dense_answers import assert_close, l2, normal
from tests.optim.problems import flat, train

pytestmark = pytest.mark.slow


MANUAL = (pathlib.Path(__file__).parents[1] / "docs" / "layers.md").read_text("utf-8")


def row_of_the_manual(name, plan):
    model = plan.model
    if model.forward_only:
        product = "columns"
    else:
        product = (
            "rows" if has_custom_vjp(model.program.ops) and not model.transposes() else "direct"
        )
    blocks = "all" if not set(plan.reasons) - plan.noisy else "some" if plan.kronecker else "none"
    return f"| {name} | {blocks} | {product} |"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_entry_point_gives_the_dense_answer(x64, name):
    model, params, args = ARCHITECTURES[name]()
    loss_fn, (theta, unravel) = l2(model), ravel_pytree(params)
    plan = Options(loss_fn, "exact").plan(params, args)

    def outputs(x):
        return model(unravel(x), *args).ravel()

    @jax.jit
    def by_rows(x):  # `jacrev` cannot batch `ragged_dot`.
        y, pull = jax.vjp(outputs, x)
        return jax.lax.map(pull, jnp.eye(len(y)))[0]

    j = (jax.jit(jax.jacfwd(outputs)) if plan.model.forward_only else by_rows)(theta)
    y = jax.jit(outputs)(theta)
    g, damped = j.T @ j, j.T @ j + 0.1 * np.eye(len(theta))

    def close(found, expected):
        assert_close(found, expected, 1e-6)

    jaxcurv.describe(loss_fn, params, *args)
    close(jaxcurv.ggn(loss_fn, params, *args) @ params, g @ theta)
    rows = jaxcurv.jacobian(model, params, *args)
    close(rows.kernel(), j @ j.T)
    close(moved := rows @ params, j @ theta)
    close(rows.T @ y.reshape(moved.shape), y @ j)
    close(
        jaxcurv.laplace(loss_fn, params, *args, curvature="diagonal").curvature.diagonal(),
        np.diag(g),
    )
    corrected = jaxcurv.ekfac(loss_fn, params, *args, fallback="kronecker")
    # With the true curvature along its eigenvectors, it is the true matrix's projection.
    dense = np.asarray(corrected.to_dense())
    close([corrected.trace(), np.sum(dense**2)], [np.trace(g), np.sum(dense * g)])
    grads, given = unravel(y @ j), {"learning_rate": 1.0, "damping": 0.1, "momentum": 0.0}

    def step(optimizer, **options):
        tx = optimizer(loss_fn, args, **options)
        return flat(tx.update(grads, tx.init(params), params, loss_args=args)[0])

    close(step(jaxcurv.natural_gradient, **given), -np.linalg.solve(damped, y @ j))
    assert step(jaxcurv.kfac, sharing="reduce") @ (y @ j) < 0
    blocks = {"mode": "exact", "fallback": "diagonal"}
    factors = jaxcurv.fisher_estimator(loss_fn, **blocks)(params, *args).factors
    close(
        step(jaxcurv.kfac, trust_radius=np.inf, experts=True, **given, **blocks),
        -flat(factors.solve(grads, 0.1, factored=True)),
    )
    assert row_of_the_manual(name, plan) in MANUAL


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: architectures.weight_norm(24, 48, 8), (24,)),
        (lambda: architectures.fourier_operator(3, 16, 2, 4), (16, 3)),
        (lambda: architectures.linear_recurrent_unit(16, 24, 8), (8, 16)),
    ],
    ids=["weight norm", "Fourier", "recurrent"],
)
def test_transformed_weights_get_factors_that_train_better_than_diagonals(build, shape):
    model, params, _ = build()
    rng = np.random.default_rng(0)

    def draw():
        return {k: np.float32(0.7 * rng.normal(size=x.shape)) for k, x in params.items()}

    params, teacher = draw(), draw()
    mixing = normal(shape[-1], shape[-1]) * np.geomspace(1, 0.05, shape[-1])[:, None]
    x = np.float32(normal(128, *shape) @ mixing)

    def loss_fn(p, x, y):
        return jaxcurv.losses.squared_error(model(p, x), y).mean()

    args = x, jax.jit(model)(teacher, x)
    rows = jaxcurv.describe(loss_fn, params, *args, fallback="kronecker").rows
    covered = sum(params[row["parameter"]].size for row in rows if "Kronecker" in row["block"])
    assert covered > 0.9 * flat(params).size
    diagonal, kronecker = (
        train(jaxcurv.kfac(loss_fn, args, fallback=kind), 150, loss_fn, params, args)[2][
            -10:
        ].mean()
        for kind in ("diagonal", "kronecker")
    )
    assert kronecker < 0.8 * diagonal


def test_a_transformed_weights_factors_have_the_partial_traces_of_its_curvature(x64):
    model, params, args = architectures.weight_norm()
    factors = jaxcurv.fisher_estimator(l2(model), "exact", fallback="kronecker")(
        params, *args
    ).factors
    (a,), (g,) = factors.kronecker("v1")
    j = jax.jit(jax.jacrev(model))(params, *args)["v1"]
    expected = np.einsum("nkio,nkjo->ij", j, j), np.einsum("nkio,nkip->op", j, j)
    assert_close((a * np.trace(g), g * np.trace(a)), expected)


def test_a_hessian_comes_from_forward_mode_or_its_refusal_names_the_way_round(x64):
    model, params, args = ARCHITECTURES["`lax.while_loop`"]()
    theta, unravel = ravel_pytree(params)
    expected = jax.jit(jax.jacfwd(jax.jacfwd(lambda x: l2(model)(unravel(x), *args))))(theta)
    assert_close(jaxcurv.hessian(l2(model), params, *args) @ params, expected @ theta)
    model, params, args = architectures.kernel()
    with pytest.raises(ValueError, match=r'kernel.*implementation="xla"'):
        jaxcurv.hessian(l2(model), params, *args) @ params


def test_a_jacobian_too_large_to_build_is_refused_with_the_way_round(monkeypatch):
    monkeypatch.setattr(derivatives, "MAX_SIZE", 10)
    model, params, args = architectures.kernel()
    with pytest.raises(ValueError, match=r'4 × 8 entries.*implementation="xla"'):
        jaxcurv.ggn(l2(model), params, *args) @ params


def test_fused_attention_is_traced_to_a_result():
    flash = pytest.importorskip("jax.experimental.pallas.ops.tpu.flash_attention").flash_attention

    def loss_fn(p, x):
        return jaxcurv.losses.l2_loss(
            flash(*[(x @ p["in"])[:, None]] * 3).mean((1, 2)) @ p["head"]
        ).mean()

    p, x = {"in": jnp.ones((8, 128)), "head": jnp.ones((128, 3))}, jnp.ones((2, 128, 8))
    found = jax.eval_shape(
        lambda: (jaxcurv.ggn(loss_fn, p, x) @ p, jaxcurv.ekfac(loss_fn, p, x) @ p)
    )
    assert found == jax.eval_shape(lambda: (p, p))
    assert "a backward pass for each output" in jaxcurv.describe(loss_fn, p, x).note


def test_strict_takes_a_graph_network_whose_scale_only_gets_noise():
    model, params, args = architectures.graph_network()
    rows = jaxcurv.describe(l2(model), params, *args, strict=True).rows
    assert "adds noise" in next(row["reason"] for row in rows if row["parameter"] == "scale")
