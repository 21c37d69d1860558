import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies

import jaxcurv
from jaxcurv import spectrum
from tests import problems
from tests.dense_answers import assert_close, normal
from tests.problems import PARAMS, V, X, Y, flat, loss_fn

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error::RuntimeWarning")]
KEY, N = jax.random.key(0), 40
ESTIMATE = jaxcurv.fisher_estimator(loss_fn, "empirical")
SPECTRA = {
    "indefinite": np.linspace(-3, 2, N),
    "negative": -np.linspace(1, 2, N),
    "rank two": np.r_[5.0, 1.0, np.zeros(N - 2)],
    "repeated": np.repeat(np.arange(N // 4) - 2.0, 4),
    "identity": np.ones(N),
    "zero": np.zeros(N),
    "tiny": 1e-12 * 0.5 ** np.arange(N),
}


def quadratic(w, matrix):
    return w @ matrix @ w / 2


def with_spectrum(values, rotate=True, dtype=float):
    basis = np.linalg.qr(normal(N, N))[0] if rotate else np.eye(N)
    dense = (basis * values @ basis.T).astype(dtype)
    return jaxcurv.hessian(quadratic, np.zeros(N, dtype), dense), dense


def check_eigenpairs(values, which, rotate=True, dtype=float, tolerance=1e-7):
    op, dense = with_spectrum(values, rotate, dtype)
    found = jax.device_get(spectrum.eigenpairs(op, KEY, 5, which=which))
    expected = np.sort(values)[:: -1 if which == "largest" else 1][:5]
    atol = tolerance * np.abs(values).max()
    assert found.converged
    np.testing.assert_allclose(found.values, expected, atol=atol)
    np.testing.assert_allclose(found.vectors @ dense, expected[:, None] * found.vectors, atol=atol)
    np.testing.assert_allclose(found.vectors @ found.vectors.T, np.eye(5), atol=tolerance)


@pytest.mark.parametrize("name", SPECTRA)
def test_eigenpairs_match_the_dense_ones(name):
    for which in "largest", "smallest":
        if (name, which) != ("tiny", "smallest"):
            check_eigenpairs(SPECTRA[name], which)
            check_eigenpairs(SPECTRA[name], which, rotate=False)
            check_eigenpairs(SPECTRA[name], which, dtype=np.float32, tolerance=1e-3)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(strategies.lists(strategies.integers(-6, 6), min_size=N, max_size=N), strategies.booleans())
def test_eigenpairs_of_any_spectrum_with_repeats(values, rotate):
    check_eigenpairs(np.array(values, float), "largest", rotate)


def test_all_eigenpairs_of_a_network_are_pytrees():
    found = spectrum.eigenpairs(jaxcurv.hessian(loss_fn, PARAMS, X, Y), KEY, 18)
    vectors = np.hstack([np.reshape(x, (18, -1)) for x in found.vectors.values()])
    dense = problems.dense_hessian(loss_fn, PARAMS, X, Y)
    assert_close(vectors.T * np.asarray(found.values) @ vectors, dense)


def test_unfinished_iterations_say_so():
    op, dense = with_spectrum(SPECTRA["indefinite"])
    with pytest.warns(RuntimeWarning, match="eigenpairs did not converge"):
        assert not spectrum.eigenpairs(op, KEY, 5, max_restarts=0).converged
    with pytest.warns(RuntimeWarning, match="eigenpairs did not converge"):
        assert not spectrum.eigenpairs(with_spectrum(np.full(N, np.nan))[0], KEY, 5).converged
    v = normal(N)
    with pytest.warns(RuntimeWarning, match="solve did not converge"):
        x, residual, converged = spectrum.solve(op, v, 3.1, max_steps=3)
    assert not converged
    assert_close(residual, np.linalg.norm(dense @ x + 3.1 * x - v) / np.linalg.norm(v))
    singular = with_spectrum(SPECTRA["rank two"])[0]
    assert not jax.jit(lambda op: spectrum.solve(op, v, 0.0).converged)(singular)


@pytest.mark.parametrize("name", ["indefinite", "rank two"])
def test_trace_and_diagonal_have_the_error_that_theory_gives(name):
    (op, dense), count = with_spectrum(SPECTRA[name]), 2000
    variances = ((dense**2).sum(1) - np.diag(dense) ** 2) / count
    cases = [
        (spectrum.trace, np.trace(dense), np.sqrt(2 * variances.sum())),
        (spectrum.diagonal, np.diag(dense), np.sqrt(variances)),
    ]
    for estimate, expected, deviation in cases:
        value, error = jax.device_get(estimate(op, KEY, count))
        assert np.all(np.abs(value - expected) < 4 * deviation)
        np.testing.assert_allclose(error, deviation, rtol=0.15)


@pytest.mark.parametrize("name", SPECTRA)
def test_density_has_the_spectrums_moments_and_range(name):
    values = SPECTRA[name]
    nodes, weights = jax.device_get(spectrum.density(with_spectrum(values)[0], KEY, 200))
    scale = np.abs(values).max() or 1
    for power in range(4):
        expected = np.mean((values / scale) ** power)
        np.testing.assert_allclose(weights @ (nodes / scale) ** power, expected, atol=0.02)
    ends = [nodes.min(), nodes.max()]
    np.testing.assert_allclose(ends, [values.min(), values.max()], atol=1e-8 * scale)


@pytest.mark.parametrize(
    ("name", "method"),
    [("indefinite", "gmres"), ("rank two", "gmres"), ("rank two", "cg"), ("zero", "cg")],
)
def test_solve_matches_the_dense_one(name, method):
    op, dense = with_spectrum(SPECTRA[name])
    solution = spectrum.solve(op, normal(N), 0.1, method=method, tol=1e-11)
    assert solution.converged
    assert_close(solution.x, np.linalg.solve(dense + 0.1 * np.eye(N), normal(N)))
    assert spectrum.solve(op, np.zeros(N), 0.1, method=method).converged


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_spectra_and_solves_hold_at_any_scale_in_float32(scale):
    values = np.linspace(1, 3, N)
    check_eigenpairs(scale * values, "largest", dtype=np.float32, tolerance=1e-3)
    op, dense = with_spectrum(scale * values, dtype=np.float32)
    value, error = spectrum.trace(op, KEY)
    assert 0 < error / scale < 1 and abs(value / scale - values.sum()) < 4 * error / scale
    for method, size in [("cg", 1.0), ("cg", scale), ("gmres", scale), ("gmres", 1e-9)]:
        v = (size * normal(N)).astype(np.float32)
        x = spectrum.solve(op, v, 0.0, method=method).x
        assert_close(x, np.linalg.solve(dense.astype(float), v), 1e-3)
    # This solution is beyond float32, by more where subnormal numbers may not be flushed.
    beyond = scale if jax.default_backend() == "cpu" else scale**1.5
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not spectrum.solve(op, (normal(N) / beyond).astype(np.float32), 0.0).converged


def test_exact_factors_as_preconditioner_solve_in_one_step():
    def regression(w, x):
        return jaxcurv.losses.l2_loss(x @ w).sum()

    x, v = normal(30, 8) * np.logspace(-2, 1, 8), normal(8, 2)
    op = jaxcurv.ggn(regression, v, x)
    factors = jaxcurv.fisher_estimator(regression, "exact")(v, x).factors
    solution = spectrum.solve(op, v, 0.01, preconditioner=factors.eigh(), max_steps=1)
    assert_close(solution.x, np.linalg.solve(x.T @ x + 0.01 * np.eye(8), v))
    assert_close(spectrum.trace(factors, KEY, 500).value, 2 * np.sum(x**2), 0.02)


@pytest.mark.slow
def test_preconditioned_gmres_solves_with_a_data_sets_indefinite_hessian():
    op = jaxcurv.hessian(loss_fn, PARAMS, jaxcurv.Dataset([(X[:8], Y[:8]), (X[8:], Y[8:])]))
    damped = problems.dense_hessian(loss_fn, PARAMS, X, Y) + 0.01 * np.eye(18)
    assert np.linalg.eigvalsh(damped)[0] < 0
    factors = ESTIMATE(PARAMS, X, Y).factors
    x = spectrum.solve(op, V, 0.01, preconditioner=factors, method="gmres").x
    assert_close(flat(x), np.linalg.solve(damped, flat(V)), 1e-6)


def test_solve_with_parameters_of_mixed_precision():
    params = PARAMS | {"b": PARAMS["b"].astype(np.float32)}
    x = spectrum.solve(jaxcurv.ggn(loss_fn, params, X, Y), V | {"b": params["b"]}, 1.0, tol=1e-5).x
    dense = problems.softmax_fisher(lambda p: problems.logits(p, X), PARAMS)
    assert_close(flat(x), np.linalg.solve(dense + np.eye(18), flat(V | {"b": params["b"]})), 1e-4)


def test_a_plain_function_is_a_matrix():
    dense, v = with_spectrum(np.arange(1.0, N + 1))[1], {"w": normal(N)}

    def product(v):
        return {"w": dense @ v["w"]}

    assert_close(spectrum.eigenpairs(product, KEY, like=v).values, [N], 1e-7)
    assert_close(spectrum.solve(product, v, 0.0).x["w"], np.linalg.solve(dense, v["w"]), 1e-7)
    # Random signs are exact on a diagonal matrix. The function now closes over another one.
    for scale in 1.0, 2.0:
        dense = scale * np.eye(N)
        assert_close(spectrum.trace(product, KEY, 2, like=v).value, scale * N)
    partial = jax.tree_util.Partial(jnp.multiply, v["w"])
    assert_close(spectrum.diagonal(partial, KEY, 2, like=v["w"]).value, v["w"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: spectrum.eigenpairs(op, KEY, N + 1), "k=41"),
        (lambda op: spectrum.eigenpairs(op, KEY, which="LM"), "which='LM'"),
        (lambda op: spectrum.eigenpairs(op, 3), "key"),
        (lambda op: spectrum.trace(np.eye(3), KEY), "matrix is a ndarray"),
        (lambda op: spectrum.trace(lambda v: v, KEY), "Pass like="),
        (lambda op: spectrum.trace(jnp.sum, KEY, like=X), r"matrix\(v\) does not match v"),
        (lambda op: spectrum.solve(jnp.conj, 1j * X, 1.0), "complex"),
        (lambda op: spectrum.trace(op, KEY, 1), "num_samples=1"),
        (lambda op: spectrum.density(op, KEY, num_steps=0), "num_steps=0"),
        (lambda op: spectrum.solve(op, normal(N), -1.0), "damping=-1.0"),
        (lambda op: spectrum.solve(op, normal(N), 1.0, preconditioner=op), "preconditioner is"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(with_spectrum(SPECTRA["zero"])[0])


def test_a_slightly_negative_eigenvalue_is_found_beside_large_ones_in_float32():
    op, _ = with_spectrum(np.r_[-0.05, np.logspace(-2, 3, N - 1)], dtype=np.float32)
    found = spectrum.eigenpairs(op, KEY, which="smallest")
    assert found.converged and found.values[0] == pytest.approx(-0.05, abs=1e-3)


@pytest.mark.parametrize("method", ["cg", "gmres"])
def test_a_solve_goes_on_past_a_small_residual_and_says_if_it_could_not(method):
    values = np.float32(np.r_[1e-2, np.logspace(0, 3, N - 1)])

    @jax.jit(static_argnums=0)
    def solved(steps):
        return spectrum.solve(lambda x: values * x, values, 0.0, method=method, max_steps=steps)

    assert solved(1000).converged
    assert_close(solved(1000).x, np.ones(N), 1e-2)
    short = solved({"cg": 60, "gmres": 28}[method])
    assert short.residual < 3e-4 and abs(short.x[0] - 1) > 0.5 and not short.converged


def test_the_gradient_through_gmres_is_in_proportion_to_a_small_vector():
    values, v = np.linspace(1, 5, N, dtype="float32"), np.full(N, 1e-12, "float32")

    def total(damping):
        return spectrum.solve(lambda x: values * x, v, damping, method="gmres").x.sum()

    assert jax.grad(total)(np.float32(1)) / 1e-12 == pytest.approx(
        -np.sum((values + 1) ** -2), 1e-3
    )


def test_a_nan_ends_a_solve_over_a_data_set_at_once():
    class Loader:
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter([(np.array([[1.0, np.nan]]),)])

    data = jaxcurv.Dataset(loader := Loader())
    op = jaxcurv.ggn(lambda w, x: jnp.mean((x @ w) ** 2), np.ones(2), data)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not spectrum.solve(op, np.ones(2), 0.1).converged
    assert loader.passes < 10
