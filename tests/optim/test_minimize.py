import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxcurv
from jaxcurv import losses
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
T, START = np.linspace(0, 4, 30), np.array([1.0, 1.0, 0.0])
Y = 2.5 * np.exp(-1.3 * T) + 0.5 + 0.05 * normal(30)


def residuals(p, y):
    return p[0] * jnp.exp(-p[1] * T.astype(y.dtype)) + p[2] - y


def loss_fn(p, y):
    return losses.squared_error(residuals(p, y)).sum()


def by_scipy(y=Y, **options):
    f, tight = jax.jit(residuals), dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    return optimize.least_squares(f, START, jax.jit(jax.jacfwd(f)), args=(y,), **tight, **options).x


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_scipy_under_any_bounds(seed):
    rng = np.random.default_rng(seed)
    lower, upper = START + [[-1], [1]] * rng.choice([0.1, 0.3, 1.0, np.inf], (2, 3))
    fit = jaxcurv.minimize(loss_fn, START, Y, bounds=(lower, upper))
    assert fit.converged and np.all((lower <= fit.params) & (fit.params <= upper))
    assert_close(
        (fit.params, fit.loss), (best := by_scipy(bounds=(lower, upper)), loss_fn(best, Y)), 1e-7
    )


def test_lists_integers_and_prefixes_serve_as_starts_and_bounds():
    expected = by_scipy(bounds=(-np.inf, [2.0, np.inf, np.inf]))
    for start, upper in ([1, 1, 0], np.array([2, np.inf, 9])), (START, [2, np.inf, 9]):
        assert_close(
            jaxcurv.minimize(loss_fn, start, Y.tolist(), bounds=(None, upper)).params,
            expected,
            1e-7,
        )
    nested = {"decay": {"a": 1.0, "b": 1.0}, "floor": 0.0}
    fit = jaxcurv.minimize(
        lambda p, y: loss_fn(jax.tree.leaves(p), y),
        nested,
        Y,
        bounds=(-9, {"decay": 2.0, "floor": 9.0}),
    )
    assert_close(fit.params, expected, 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_path_does_not_depend_on_units(dtype):
    @jax.jit(static_argnums=1)
    def fit(units, steps):
        found = jaxcurv.minimize(
            lambda p: loss_fn(p / units, dtype(Y)), dtype(START) * units, max_steps=steps
        )
        return found.params / units, found.converged

    with jax.enable_x64(dtype is np.float64):
        for steps in 2, 100:
            (plain, _), (scaled, converged) = (
                fit(dtype(x), steps) for x in ([1] * 3, [1e20, 1e-9, 1e-22])
            )
            assert_close(scaled, plain, 300 * np.finfo(dtype).eps ** 0.8)
            assert converged == (steps == 100)


def test_under_vmap_one_bad_fit_spoils_no_other():
    ys, starts = np.stack([Y, Y * np.nan, 2 * Y, Y]), np.stack([START] * 3 + [START - 9])
    fits = jax.jit(jax.vmap(lambda p, y: jaxcurv.minimize(loss_fn, p, y, bounds=(-5.0, np.inf))))(
        starts, ys
    )
    assert fits.converged.tolist() == [True, False, True, False]
    assert_close(fits.params[::2], [by_scipy(), by_scipy(2 * Y)], 1e-7)


def test_a_classifier_with_an_unmarked_penalty_reaches_newtons_minimum():
    x, y = normal(40, 6), np.arange(40) % 3

    def objective(p):
        logits = x @ p["w"] + p["b"][None]
        return losses.softmax_cross_entropy_with_integer_labels(logits, y).mean() + 3 * jnp.sum(
            p["w"] ** 2
        )

    fit = jaxcurv.minimize(objective, {"w": normal(6, 3), "b": np.zeros(3)})
    assert fit.converged and fit.steps < 15 and np.abs(fit.params["b"]).max() < 1
    assert max(np.abs(x).max() for x in jax.jit(jax.grad(objective))(fit.params).values()) < 1e-9


def test_complex_parameters_reach_the_least_squares_solution():
    x, y = normal(9, 2) + 1j * normal(9, 2, seed=1), normal(9) + 1j * normal(9, seed=1)
    fit = jaxcurv.minimize(lambda w: losses.squared_error(x @ w, y).sum(), np.zeros(2, complex))
    assert fit.converged
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(x, y)[0], atol=1e-10)


def test_an_exact_fit_converges_and_a_frozen_parameter_stays():
    def shifted(p, y):
        return loss_fn([p["a"], p["b"], p["c"]], y)

    start, y = {"a": 1.0, "b": 1.0, "c": 1e6}, 2 * np.exp(-0.7 * T) + 1e6
    fit = jaxcurv.minimize(shifted, start, y, frozen={"a": False, "b": False, "c": True})
    assert fit.converged and fit.params["c"] == 1e6
    assert_close([fit.params["a"], fit.params["b"]], [2, 0.7])


@pytest.mark.parametrize(
    "stalls",
    [
        lambda p: losses.l2_loss(p - 1).sum() + 5 * jnp.abs(p - 0.1).sum(),
        lambda p: losses.l2_loss(jnp.where(p > 0.6, jnp.nan, p) - 1).sum(),
        lambda p: losses.l2_loss(p[0]) - p[1],
    ],
    ids=["kink", "wall", "no bottom"],
)
def test_a_stall_is_not_convergence(stalls):
    fit = jaxcurv.minimize(stalls, np.array([0.5, 0.3]), max_steps=200)
    assert not fit.converged and fit.loss < stalls(np.array([0.5, 0.3]))


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"bounds": (2.0, 3.0)}, Y, "starts outside"),
        ({"bounds": (3.0, -3.0)}, Y, "lower bound of params is above"),
        ({"bounds": (np.zeros(4), 9.0)}, Y, "bounds does not fit params"),
        ({"max_steps": 0}, Y, "max_steps=0"),
        ({}, Y * np.inf, "loss at the start is inf"),
    ],
)
def test_bad_input_is_refused(options, y, message):
    with pytest.raises(ValueError, match=message):
        jaxcurv.minimize(loss_fn, START, y, **options)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda a: jnp.linalg.solve(a, jnp.ones(2)),
        lambda a: jax.scipy.linalg.solve(a, jnp.ones(2), assume_a="pos"),
        lambda a: jax.scipy.linalg.expm(-a)[0],
    ],
    ids=["lu", "cholesky", "expm"],
)
def test_a_model_with_a_linear_solve_is_fitted(f):
    def model(p):
        return f(jnp.diag(p) + 0.3)

    truth = np.array([1.5, 0.4])
    y = jax.jit(model)(truth)
    fit = jaxcurv.minimize(lambda p: jnp.sum((model(p) - y) ** 2), np.array([1.0, 0.2]))
    assert fit.converged
    assert_close(fit.params, truth, 1e-7)


def test_an_integer_start_is_fitted_and_a_gradient_that_is_not_finite_is_named():
    def gaps(p, y):
        return jnp.nansum((p["a"] * T - y) ** 2) + (p["b"] - 0.5) ** 2

    start = {"a": np.arange(3).max(), "b": jnp.array(1)}
    assert_close(jaxcurv.minimize(gaps, start, 1.5 * T).params, [1.5, 0.5])
    with pytest.raises(ValueError, match="not finite for:\n  a\nLeave out"):
        jaxcurv.minimize(gaps, start, np.r_[np.nan, T[1:]])


def test_integers_that_would_wrap_are_refused():
    def drift(p, ms):
        return jnp.sum((p * (ms - ms[0]) - 1) ** 2)

    ms = 1_700_000_000_000 + np.arange(3)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=r"1700000000000, which does not fit.*offset"):
            jaxcurv.minimize(drift, 1.0, ms)
        with pytest.raises(ValueError, match="does not fit"):
            jaxcurv.Dataset([ms]).pool(drift, 1.0)
