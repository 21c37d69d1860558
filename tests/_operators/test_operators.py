import dataclasses
import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from hypothesis import given, settings, strategies
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from matfree import decomp, eig

import jaxcurv
from jaxcurv import fisher, ggn, hessian, losses
from tests import problems
from tests.dense_answers import assert_close, jacobian, normal
from tests.problems import PARAMS, V, X, Y, dense_hessian, flat, group, logits, loss_fn

pytestmark = pytest.mark.usefixtures("x64")
empirical = functools.partial(fisher, mode="empirical")


@functools.cache
def answers():
    """The dense Hessian and Fisher of the shared problem."""
    dense_fisher = problems.softmax_fisher(lambda p: logits(p, X), PARAMS)
    return dense_hessian(loss_fn, PARAMS, X, Y), dense_fisher


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", problems.REFERENCE_LOSSES)
def test_products_match_curvlinops(reference, name):
    data = reference(name)
    last = ("ggn", fisher) if name == "sequence" else ("empirical_fisher", empirical)
    for expected, build in ("hessian", hessian), ("ggn", ggn), last:
        op = build(problems.REFERENCE_LOSSES[name], group(data, "params"), data["x"], data["y"])
        assert_close(op @ group(data, "v"), group(data, expected))


def test_recurrent_tied_model_matches_dense_jacobians():
    params, args = problems.TIED, (problems.TOKENS, problems.NEXT)
    model = functools.partial(problems.tied_logits, tokens=args[0])
    v = flat(params)

    def product(build):
        return build(problems.tied_loss, params, *args) @ params

    assert_close(product(ggn), problems.softmax_fisher(model, params) @ v)
    # An example's positions share one gradient.
    j = jacobian(lambda p: problems.cross_entropy(model(p), args[1]).sum(1), params)
    assert_close(product(empirical), j.T @ j @ v / args[1].size)


@pytest.mark.slow
def test_the_grus_own_derivative_rule_serves_both_products():
    params, xs = jaxcurv.gru.init(jax.random.key(0), 2, 3), normal(4, 3, 2)
    params = jax.tree.map(lambda x: np.asarray(x, float), params)

    def model(p):
        return jaxcurv.gru.apply(p, xs)[0][:, -1]

    def f(p):
        return problems.cross_entropy(model(p), Y[:4]).mean()

    v = jax.tree.map(lambda x: normal(*x.shape), params)
    assert_close(flat(ggn(f, params) @ v), problems.softmax_fisher(model, params) @ flat(v))
    gradient = jax.jit(lambda t: jax.grad(f)(jax.tree.map(lambda p, v: p + t * v, params, v)))
    difference = (flat(gradient(1e-5)) - flat(gradient(-1e-5))) / 2e-5
    assert_close(hessian(f, params) @ v, difference, 1e-7)


@pytest.mark.parametrize("mode", ["gradients", "curvature_prop_GGN"])
def test_random_modes_are_unbiased(mode):
    op = fisher(loss_fn, PARAMS, X, Y, mode=mode, key=jax.random.key(0), num_samples=2000)
    assert_close(flat(op @ V), answers()[1] @ flat(V), 0.03)


def test_two_losses_of_one_example_give_the_estimators_matrix_with_the_same_draws():
    def two(w, x):
        y = x @ w
        return losses.l2_loss(y[:, 0]).sum() + 3 * losses.squared_error(jnp.sin(y)).mean()

    args, mode, key = (normal(2, 3), X[:1]), "gradients", jax.random.key(1)
    factors = jaxcurv.fisher_estimator(two, mode, num_samples=2)(*args, key=key).factors
    assert_close(
        fisher(two, *args, mode=mode, key=key, num_samples=2).to_dense(), factors.to_dense()
    )


def test_gauss_newton_takes_masks_and_leaves_out_regularisers_and_aux():
    def masked(p, x, y, mask):
        each = problems.cross_entropy(logits(p, x), y)
        total = jnp.where(mask, each, 0).sum() / mask.sum() + jnp.sum(p["w"] ** 2)
        return total, losses.l2_loss(x @ p["w"]).mean()

    args = np.r_[X, 9 * X], np.r_[Y, Y], np.arange(32) < 16
    assert_close(ggn(masked, PARAMS, *args, has_aux=True).to_dense(), answers()[1])
    penalty = np.diag(np.arange(18) >= 12) * 2
    assert_close(hessian(masked, PARAMS, *args, has_aux=True).to_dense(), answers()[0] + penalty)


def test_gauss_newton_of_a_convex_loss_of_a_linear_model_is_its_hessian():
    def robust(w, x):
        return losses.convex(lambda y: jnp.cosh(y.sum(-1)) + y[:, 0] ** 4)(x @ w).mean()

    assert_close(ggn(robust, PARAMS["w"], X).to_dense(), dense_hessian(robust, PARAMS["w"], X))


def test_wrt_zeroes_the_other_rows_and_columns():
    wrt, chosen = {"b": True, "u": False, "w": True}, (np.arange(18) < 3) | (np.arange(18) >= 12)
    for build, dense in zip((hessian, ggn), answers(), strict=True):
        product = build(loss_fn, PARAMS, X, Y, wrt=wrt) @ V
        assert_close(flat(product), chosen * (dense @ (chosen * flat(V))))


def with_rule(backward):
    tanh = jax.custom_vjp(jnp.tanh)
    tanh.defvjp(lambda x: (tanh(x),) * 2, lambda y, g: (backward(g) * (1 - y**2),))
    return lambda p, x, y: problems.cross_entropy(tanh(x @ p["w"] + p["b"]) @ p["u"], y).mean()


@pytest.mark.parametrize("index", [0, 1])
def test_products_pass_through_custom_vjp_unless_it_clips(index):
    build = (hessian, ggn)[index]
    assert_close(build(with_rule(lambda g: g), PARAMS, X, Y).to_dense(), answers()[index])
    with pytest.raises(ValueError, match="not linear"):
        build(with_rule(lambda g: jnp.clip(g, -1, 1)), PARAMS, X, Y) @ V


scalars = strategies.floats(-4, 4)


@settings(derandomize=True, deadline=None, database=None, max_examples=15)
@given(scalars, scalars, scalars.map(abs))
def test_sums_multiples_and_damping_are_those_of_the_matrices(a, b, damping):
    h, g = hessian(loss_fn, PARAMS, X, Y), ggn(loss_fn, PARAMS, X, Y)
    op = (np.float64(a) * h - g * jnp.asarray(b) + -h / 3).damped(damping)
    dense = (a - 1 / 3) * answers()[0] - b * answers()[1] + damping * np.eye(18)
    assert_close(op.to_dense(), dense)
    assert_close(flat(op(V)), dense @ flat(V))


def test_factors_add_to_an_operator_from_either_side():
    factors = jaxcurv.fisher_estimator(loss_fn, "exact")(PARAMS, X, Y).factors
    op, expected = ggn(loss_fn, PARAMS, X, Y), flat(factors @ V) - answers()[1] @ flat(V)
    assert_close(flat((factors - op) @ V), expected)
    assert_close(flat((factors + -op) @ V), expected)


@pytest.mark.parametrize("solver", ["cg", "lineax"])
def test_operator_goes_into_solvers_as_it_is(solver):
    op, v = ggn(loss_fn, PARAMS, X, Y).damped(0.1), jax.tree.map(jnp.asarray, V)
    if solver == "lineax":
        wrapped = lineax.FunctionLinearOperator(op, v, lineax.positive_semidefinite_tag)
        x = lineax.linear_solve(wrapped, v, lineax.CG(1e-12, 1e-12)).value
    else:
        x = jax.jit(lambda op: jax.scipy.sparse.linalg.cg(op, v, tol=1e-12)[0])(op)
    assert_close(flat(x), np.linalg.solve(answers()[1] + 0.1 * np.eye(18), flat(V)))


def test_products_transpose_through_scans_and_samples():
    args = problems.tied_loss, problems.TIED, problems.TOKENS, problems.NEXT
    op = hessian(*args) + fisher(*args, mode="gradients", key=jax.random.key(0), num_samples=2)
    both = jax.jit(lambda op, v: (jax.linear_transpose(op, v)(v)[0], op @ v))
    assert_close(*both(op, problems.TIED))


def test_product_with_a_constant_vector_survives_the_compilers_fusions():
    def f(p, x, y):
        return problems.cross_entropy(jnp.tanh(x @ p[0]) @ p[1], y).sum()

    with jax.enable_x64(False):
        params = [normal(64, 24) / 8, normal(24, 10)]
        op = ggn(f, params, normal(600, 64), np.arange(600) % 10)
        constant = jax.jit(lambda op: op @ jax.tree.map(jnp.ones_like, params))(op)
        assert_close(constant, op @ jax.tree.map(np.ones_like, params), 1e-4)


def test_operator_goes_into_matfree_as_it_is():
    top = jax.jit(lambda op: eig.eigh_partial(decomp.tridiag_sym(18))(op, V)[0][-1])
    assert_close(top(hessian(loss_fn, PARAMS, X, Y)), np.linalg.eigvalsh(answers()[0])[-1])


def test_new_values_neither_retrace_nor_become_constants():
    traces = []

    def counted(p, x, y):
        traces.append(None)
        return loss_fn(p, x, y)

    apply = jax.jit(lambda op, v: op @ v)
    apply(ggn(counted, V, 2 * X, Y).damped(1.0), V)
    before = len(traces)
    product = apply(ggn(counted, PARAMS, X, Y).damped(0.0), V)
    assert len(traces) == before
    assert_close(flat(product), answers()[1] @ flat(V))


def test_a_changed_unhashable_argument_is_not_served_from_the_cache():
    config = dataclasses.make_dataclass("Config", ["scale"])(1.0)
    f = lambda w, config: config.scale * w**2  # noqa: E731
    assert hessian(f, 1.0, config) @ 1.0 == 2
    config.scale = 5.0
    assert hessian(f, 1.0, config) @ 1.0 == 10


def test_equinox_model_with_functions_among_its_leaves():
    model = eqx.nn.MLP(2, 3, 2, 1, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(model, eqx.is_array)
    op = ggn(lambda m, x, y: problems.cross_entropy(jax.vmap(m)(x), y).mean(), model, X, Y)
    expected = problems.softmax_fisher(lambda w: jax.vmap(eqx.combine(w, rest))(X), weights)
    assert_close(jax.jit(lambda op: op.to_dense())(op), expected)
    assert_close(flat(eqx.filter(op @ model, eqx.is_array)), expected @ flat(weights))


def test_half_precision_and_integer_parameters():
    params = {k: jnp.asarray(x, jnp.bfloat16) for k, x in PARAMS.items()} | {"z": np.int32(3)}
    product = ggn(loss_fn, params, X.astype(jnp.bfloat16), Y) @ (V | {"z": 1.0})
    assert_close(flat(product), np.r_[answers()[1] @ flat(V), 0], 0.05)


def centred(axis_name):
    """A loss whose examples interact across replicas, as under batch norm."""

    def f(p, x, y):
        z = logits(p, x)
        mean = z.mean(0) if axis_name is None else jax.lax.pmean(z.mean(0), axis_name)
        return problems.cross_entropy(z - 0.5 * mean, y).mean()

    return f


def products(x, y, axis_name=None):
    ops = [build(centred(axis_name), PARAMS, x, y, axis_name=axis_name) for build in (hessian, ggn)]
    ops.append(empirical(with_rule(lambda g: g), PARAMS, x, y, axis_name=axis_name))
    return [op @ V for op in ops]


@functools.cache
def on_one_device():
    return jax.jit(products)(X, Y)


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["pmap", "vmap", "shard_map", "unchecked"])
def test_replicas_match_one_large_batch(kind):
    if kind in ("pmap", "vmap"):
        mapped = getattr(jax, kind)(functools.partial(products, axis_name="i"), axis_name="i")
        run = mapped if kind == "pmap" else jax.jit(mapped)
        result = run(X.reshape(4, 4, 2), Y.reshape(4, 4))
        result = jax.tree.map(lambda x: np.asarray(x)[-1], result)
    else:
        axes = "i", "j"
        mapped = jax.shard_map(
            functools.partial(products, axis_name=axes),
            mesh=jax.make_mesh((4, 2), axes, (AxisType.Auto,) * 2),
            in_specs=P(axes),
            out_specs=P(),
            check_vma=kind == "shard_map",
        )
        result = jax.jit(mapped)(X, Y)
    for actual, expected in zip(result, on_one_device(), strict=True):
        assert_close(actual, expected)


@pytest.mark.cpu
def test_solves_and_eigenpairs_run_inside_shard_map():
    def run(f, check_vma):
        mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
        mapped = jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P(), check_vma=check_vma)
        return jax.jit(mapped(lambda x, y: f(ggn(loss_fn, PARAMS, x, y, axis_name="i"))))(X, Y)

    top = run(lambda op: jaxcurv.spectrum.eigenpairs(op, jax.random.key(0)).values, True)
    assert_close(top, np.linalg.eigvalsh(answers()[1])[-1])
    # JAX's own solvers fail under check_vma=True, whatever the matrix.
    x = run(lambda op: jaxcurv.spectrum.solve(op, V, 1.0, tol=1e-11).x, False)
    assert_close(flat(x), np.linalg.solve(answers()[1] + np.eye(18), flat(V)))


@pytest.mark.cpu
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches_and_parameters_need_no_axis_name(axis_type):
    mesh = jax.make_mesh((2, 3), ("data", "model"), (axis_type,) * 2, devices=jax.devices()[:6])
    specs = {"b": P("model"), "u": P("model"), "w": P(None, "model")}
    rows = P("data") if axis_type == AxisType.Explicit else None

    def f(p, x, y):
        z = jnp.dot(jnp.tanh(x @ p["w"] + p["b"]), p["u"], out_sharding=rows)
        return problems.cross_entropy(z, y).mean()

    @jax.jit
    def run(params, v, x, y):
        op, streamed = ggn(f, params, x, y), ggn(f, params, jaxcurv.Dataset([(X, Y)] * 2))
        solution = jaxcurv.spectrum.solve(op, v, 1.0, tol=1e-11).x
        others = hessian(f, params, x, y), streamed, empirical(f, params, x, y)
        return op.to_dense(), solution, *(other @ v for other in others)

    (h, g), v = answers(), flat(V)
    expected = g, np.linalg.solve(g + np.eye(18), v), h @ v, g @ v, on_one_device()[2]
    with jax.set_mesh(mesh):
        results = run(*jax.device_put((PARAMS, V, X, Y), (specs, specs, P("data"), P("data"))))
    for result, answer in zip(results, expected, strict=True):
        assert_close(result, answer)


def test_replicas_draw_their_own_noise():
    def dense(x, y):
        key = jax.random.key(0)
        return fisher(
            loss_fn, PARAMS, x, y, mode="curvature_prop", key=key, axis_name="i"
        ).to_dense()

    # With the same example and the same noise everywhere, the rank would be 1.
    matrix = jax.jit(jax.vmap(dense, axis_name="i"))(np.stack([X[:1]] * 8), np.stack([Y[:1]] * 8))
    assert np.linalg.matrix_rank(np.asarray(matrix)[0], 1e-9) == 2


def test_lowers_for_accelerators_at_full_precision_and_without_callbacks():
    def run(p, x, y):
        op = hessian(loss_fn, p, x, y) + ggn(loss_fn, p, x, y)
        return jaxcurv.spectrum.eigenpairs(op, jax.random.key(0))

    def lower(f):
        with jax.enable_x64(False):
            return (
                jax.jit(f).trace(PARAMS, X, Y).lower(lowering_platforms=("cuda", "tpu")).as_text()
            )

    text = lower(run)
    dots = [line for line in text.splitlines() if "dot_general" in line]
    assert dots and all("HIGHEST" in line for line in dots)
    assert "callback" not in text + lower(functools.partial(jaxcurv.ekfac, loss_fn))


def test_display_names_the_matrix_and_escapes_parameters():
    op = hessian(lambda p: p["<b>"].sum(), {"<b>": np.ones(3)})
    assert repr((2 * op).damped(0.5)) == "((2 Hessian) + 0.5 I): a 3 × 3 operator"
    assert "&lt;b&gt;" in op._repr_html_() and "<b>" not in op._repr_html_()


def unmarked(p, x, y):
    return logits(p, x).sum()


def of_any_kind(p, x, y):
    return jaxcurv.identity_loss(logits(p, x), "sum")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: op @ {"w": V["w"]}, "b is missing"),
        (lambda op: op @ (V | {"b": X}), "b has shape"),
        (lambda op: op + 0.1, "damped"),
        (lambda op: op * V, "op @ v"),
        (lambda op: op.damped(-1.0), "damping=-1.0"),
        (lambda op: op + hessian(jnp.sum, X), "does not match"),
        (lambda op: hessian(jnp.sum, np.zeros(10**5)).to_dense(), "100,000 × 100,000"),
        (lambda op: hessian(logits, PARAMS, X) @ V, "real scalar"),
        (lambda op: fisher(loss_fn, PARAMS, X, Y, mode="gradients"), "key is missing"),
        (lambda op: fisher(loss_fn, PARAMS, X, Y, mode="true"), "is not known"),
        (lambda op: ggn(unmarked, PARAMS, X, Y) @ V, "no marked loss"),
        (lambda op: ggn(of_any_kind, PARAMS, X, Y) @ V, "no distribution"),
        (lambda op: ggn(loss_fn, PARAMS, X, Y, axis_name="i") @ V, "no enclosing map"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(hessian(loss_fn, PARAMS, X, Y))


@pytest.mark.slow
def test_import_loads_no_optional_dependency():
    code = (
        "import sys, jaxcurv; sys.exit(bool({'matfree', 'matplotlib', 'tqdm'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
