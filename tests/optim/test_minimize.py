from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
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
    assert "at the start is not finite" in str(fits.reason[1]) and "outside" in str(fits.reason[3])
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
    params, _, _, converged = fit
    assert not converged and fit.reason != 0 and fit.loss == stalls(params)
    assert fit.loss < stalls(np.array([0.5, 0.3]))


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


def test_integer_starts_are_fitted_unless_they_index_and_points_under_nansum_are_left_out():
    class Start(NamedTuple):
        a: int
        b: np.ndarray
        which: int

    def gaps(p, y):
        return jnp.nansum((p.a * T - y) ** 2) + (p.b[p.which] - 0.5) ** 2

    y = np.r_[1.5 * T[:-1], np.nan]
    a, b, which = jaxcurv.minimize(gaps, Start(2, np.array([3, 4]), 1), y).params
    assert_close([a, b], [1.5, 3, 0.5])
    assert type(which) is int


@pytest.mark.parametrize("power", [0.9, 1.0])
def test_a_gradient_that_is_not_finite_is_named_at_the_start_and_later(power):
    def hill(p):
        return jnp.sum((p["top"] / (1 + (T / p["k"]) ** p["n"]) - 1 / (1 + T**0.8)) ** 2)

    with pytest.raises(ValueError, match="not finite for:\n  k\nLeave out"):
        jaxcurv.minimize(hill, {"top": 2.0, "k": 1.5, "n": power})


def test_integers_that_would_wrap_are_refused():
    def drift(p, ms):
        return jnp.sum((p * (ms - ms[0]) - 1) ** 2)

    ms = 1_700_000_000_000 + np.arange(3)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match=r"1700000000000, which does not fit.*offset"):
            jaxcurv.minimize(drift, 1.0, ms)
        with pytest.raises(ValueError, match="does not fit"):
            jaxcurv.Dataset([ms]).pool(drift, 1.0)


def test_float64_that_float32_would_blur_is_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"change by up to 0\.12.*offset"):
        jaxcurv.minimize(lambda p, t: jnp.sum((p - t) ** 2), 2459000.0, 2459000 + T)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("unit", "epoch"), [(1e-20, 0), (1e19, 0), (1, 2459000)])
def test_a_peak_is_found_in_float32_in_any_unit_and_at_any_date(unit, epoch):
    def peak(p, t):
        return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]

    t, units, origin = np.arange(64) / 4, np.array([unit, 1, 1, unit]), [0, epoch, 0, 0]
    y, start = unit * np.array(peak([3, 7.5, 1, 1], t)), units * [2, 7, 0.75, 0.5] + origin
    with jax.enable_x64(False):
        fit = jaxcurv.minimize(lambda p, t, y: jnp.sum((peak(p, t) - y) ** 2), start, t + epoch, y)
    assert fit.converged
    assert_close((np.array(fit.params, float) - origin) / units, [3, 7.5, 1, 1], 1e-5)


def test_a_parabola_over_calendar_years_is_fitted_in_float32():
    t = 2000 + np.arange(25.0)
    y = np.polyval([1, 1, 1], (t - 2012) / 12) + 0.05 * normal(25)
    with jax.enable_x64(False):
        fit = jaxcurv.minimize(lambda p, x: jnp.sum((x @ p - y) ** 2), np.zeros(3), np.vander(t, 3))
    assert fit.converged
    assert_close(
        np.polyval(np.array(fit.params, float), t), np.polyval(np.polyfit(t, y, 2), t), 0.01
    )


def test_a_variance_is_learned_from_far_away():
    x, y = normal(30, 2), 1e4 * Y

    def likelihood(p):
        return losses.gaussian_negative_log_likelihood(x @ p["w"], y, p["s"]).sum()

    fit = jaxcurv.minimize(likelihood, {"w": np.zeros(2), "s": 0.0})
    w, squares = np.linalg.lstsq(x, y)[:2]
    assert fit.converged
    assert_close([fit.params["w"] / w, fit.params["s"]], [1, 1, np.log(squares[0] / 30)], 1e-7)


def test_bounds_with_infinite_slopes_and_starts_beside_them_trap_no_fit():
    def root(p):
        return jnp.sum((p[2] * jnp.sqrt(p[0] + T**2) - 0.8 * np.hypot(0.3, T) + p[1]) ** 2)

    for start in [1.0, 1.0, 1.0], [1e-10, 1e-10, 1e-10], [30.0, 0.0, 0.01]:
        fit = jaxcurv.minimize(root, np.array(start), bounds=(0, np.inf))
        assert fit.converged
        assert_close(fit.params, [0.09, 0, 0.8], 1e-7)


def test_negative_weights_count_in_the_gradient():
    weights = np.array([3.0, -1.0, 2.0])
    fit = jaxcurv.minimize(lambda p, w: jnp.sum(w * (p - np.arange(3.0)) ** 2), 5.0, weights)
    assert fit.converged
    assert_close(fit.params, 0.75, 1e-6)


def test_a_function_is_known_by_its_program_and_never_by_its_name(caplog):
    def defined(shift):
        return lambda p: jnp.sum((jnp.exp(p) - known["y"] - shift) ** 2)

    known = {"y": np.full(2, 2.0)}
    first = defined(0.0)
    assert_close(jaxcurv.minimize(first, 0.0).params, np.log(2))
    known["y"] = np.full(2, 3.0)
    with jax.log_compiles():
        found = [jaxcurv.minimize(f, 0.0).params for f in (first, defined(0.0))]
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        found.append(jaxcurv.minimize(defined(1.0), 0.0).params)
    assert "Compiling" in caplog.text
    assert_close(found, np.log([3, 3, 4]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("upper", "mode"), [(2.0, jax.jacrev), (9.0, jax.jacrev), (2.0, jax.jacfwd)]
)
def test_the_derivative_is_that_of_the_minimum(upper, mode):
    def found(given):
        def closing(p, y):
            return loss_fn(p, y) + given[0] * jnp.cosh(p[2])

        bounds = -9.0, jnp.stack([upper + given[1], 9, 9])
        fit = jaxcurv.minimize(closing, START, Y * (1 + given[2] * T), bounds=bounds)
        return jnp.append(fit.params, fit.loss)

    given, steps = np.array([0.5, 0.1, 0.05]), 1e-4 * np.eye(3)
    slopes, ends = (jax.jit(jax.vmap(f)) for f in (mode(found), found))
    expected = (ends(given + steps) - ends(given - steps)).T / 2e-4
    assert_close(slopes(np.stack([given, given]))[1], expected, 1e-5)


@pytest.mark.cpu
@pytest.mark.slow_after(0)
@pytest.mark.parametrize("way", ["points", "vmap", "shard_map", "groups"])
def test_fits_are_the_same_on_a_mesh_and_in_groups(way):
    def fit(y):
        return jaxcurv.minimize(loss_fn, START, y).params

    mesh, ys = jax.make_mesh((2,), ("d",)), Y * np.linspace(1, 9, 18)[:, None]
    if way == "groups":
        found = jax.vmap(fit)(ys)[-1]
    else:
        many = jax.vmap(fit)
        split = jax.shard_map(many, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        f, x = {"points": (fit, ys[-1]), "vmap": (many, ys), "shard_map": (split, ys)}[way]
        with jax.set_mesh(mesh):
            found = np.array(jax.jit(f)(jax.device_put(x, P("d")))).reshape(-1, 3)[-1]
    assert_close(found, by_scipy(ys[-1]), 1e-7)


@pytest.mark.cpu
@pytest.mark.slow
def test_sharded_parameters_are_fitted_and_stay_sharded():
    def loss(p, x, y):
        return jnp.sum((x @ p[0] + p[1][None] - y) ** 2)

    x, y = np.random.default_rng(0).normal(size=(2, 20, 4))
    with jax.set_mesh(jax.make_mesh((2,), ("d",))):
        start = jax.device_put((np.zeros((4, 4)), np.zeros(4)), (P(None, "d"), P("d")))
        w, b = jaxcurv.minimize(loss, start, x, jax.device_put(y, P(None, "d"))).params
    assert w.sharding.spec == P(None, "d")
    assert_close(np.vstack([w, b]), np.linalg.lstsq(np.c_[x, np.ones(20)], y)[0], 1e-7)


@pytest.mark.cpu
def test_a_loss_that_sums_over_replicas_is_refused():
    def fit(y):
        return jaxcurv.minimize(lambda p: jax.lax.psum(jnp.sum((p - y) ** 2), "d"), 0.0).params

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    with pytest.raises(ValueError, match=r"mapped axis 'd'.*plain jax.jit"):
        jax.jit(jax.shard_map(fit, mesh=mesh, in_specs=P("d"), out_specs=P()))(Y)
