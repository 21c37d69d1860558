import pickle

import diffrax
import iminuit
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import jaxcurv
from jaxcurv import curve_fit
from tests import fits
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
T, SIGMA = np.linspace(0, 4, 30), np.linspace(0.05, 0.2, 30)
START = {"a": 1.0, "c": 0.5, "tau": 1.0}


def decay(p, t):
    return p["a"] * jnp.exp(-t / p["tau"]) + p["c"]


def plain(t, a, c, tau):
    return a * np.exp(-t / tau) + c


Y = plain(T, 3, 0.5, 1.5) + SIGMA * normal(30)


def by_scipy(t=T, y=Y, sigma=SIGMA, start=(1, 0.5, 1)):
    tight = {"ftol": 1e-15, "xtol": 1e-15, "absolute_sigma": sigma is not None}
    return optimize.curve_fit(plain, t, y, start, sigma, **tight)


def by_minuit(chi_square, start):
    minuit = iminuit.Minuit(chi_square, **{k: 1.01 * float(x) for k, x in start.items()})
    minuit.tol, minuit.strategy = 1e-6, 2
    return minuit.migrad().minos()


@pytest.mark.parametrize("sigma", [SIGMA, None], ids=["absolute", "from the residuals"])
def test_values_and_errors_are_scipys(sigma):
    fit, (best, covariance) = curve_fit(decay, START, T, Y, sigma), by_scipy(sigma=sigma)
    errors = np.sqrt(np.diag(covariance))
    residuals = (plain(T, *best) - Y) / (1 if sigma is None else sigma)
    assert fit.converged and fit.dof == 27 and "converged" in str(fit.reason)
    assert_close((fit.params, fit.chi_square), (best, residuals @ residuals), 1e-6)
    assert_close((fit.errors, fit.covariance), (errors, covariance), 1e-5)
    assert_close(fit.correlation, covariance / np.outer(errors, errors), 1e-5)


def test_a_frozen_parameter_and_derived_quantities_are_lmfits():
    model = lmfit.Model(plain)
    start = model.make_params(a=1, c={"value": 0.5, "vary": False}, tau=1)
    start.add("area", expr="a * tau")
    peer = model.fit(Y, start, t=T, weights=1 / SIGMA, scale_covar=False)
    fit = curve_fit(decay, START, T, Y, SIGMA, frozen={"c": True}, bounds={"tau": (0, None)})
    value, error = fit.propagate(lambda p: {"area": p["a"] * p["tau"], "band": decay(p, T)})
    assert fit.dof == peer.nfree and fit.errors["c"] == 0 and fit.interval("c") == (0.5, 0.5)
    assert_close(fit.covariance[::2, ::2], peer.covar, 1e-4)
    assert not fit.covariance[1].any()
    area = peer.params["area"]
    assert_close([value["area"], error["area"]], [area.value, area.stderr], 1e-5)
    assert_close(error["band"], peer.eval_uncertainty(sigma=1), 0.03)  # It has Student's factor.


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss", ["normal", "poisson", "huber"])
def test_intervals_are_minuits(loss):
    y = np.random.default_rng(0).poisson(plain(T, 30, 4, 1.0)) if loss == "poisson" else Y
    y = y + 3 * (np.arange(30) == 7)

    def chi_square(a, c, tau):
        mean = plain(T, a, c, tau)
        if loss == "poisson":
            return 2 * special.kl_div(y, mean.clip(1e-9)).sum()
        return 2 * special.huber(1 if loss == "huber" else 1e9, (mean - y) / SIGMA).sum()

    fit = curve_fit(decay, START, T, y, None if loss == "poisson" else SIGMA, loss=loss)
    peer = by_minuit(chi_square, fit.params)
    assert fit.converged and fit.chi_square == pytest.approx(peer.fval, abs=1e-6)
    for name, ends in peer.merrors.items():
        found = np.array(fit.interval(name)) - peer.values[name]
        assert found == pytest.approx([ends.lower, ends.upper], rel=0.01)


def test_counts_have_the_fishers_errors_and_keep_their_digits_in_float32():
    counts = np.random.default_rng(0).poisson([1e6] * 50)
    with jax.enable_x64(False):
        fit = curve_fit(lambda p, x: p, 1, None, counts, loss="poisson")
    expected = [counts.mean(), (counts.mean() / 50) ** 0.5]
    assert [fit.params, fit.errors] == pytest.approx(expected, rel=1e-6)
    assert fit.chi_square == pytest.approx(2 * special.kl_div(counts, counts.mean()).sum(), 1e-3)


def test_a_lines_interval_is_its_error_until_a_bound_or_the_data_end_it():
    def line(p, t):
        return p["w"][0] * t + p["w"][1] + p["w"][2] + p["k"] * t**2

    start, bounds = {"w": [0.0, 0.0, 0.0] * np.ones(3), "k": -1.0}, {"k": (None, 0.0)}
    free = curve_fit(line, start, T, Y, frozen={"w": [False, False, True]})
    w, error = free.params["w"], free.errors["w"]
    assert error[2] == 0 and free.dof == 27
    assert_close(free.interval("w", 2), (w - 2 * error, w + 2 * error), 1e-6)
    fit = curve_fit(line, start, T, Y, bounds=bounds)
    assert fit.converged and fit.params["k"] == 0 and fit.interval("k")[1] == 0
    assert np.isinf(fit.errors["w"]).tolist() == [False, True, True]
    assert fit.interval("w[1]") == (-np.inf, np.inf) and fit.correlation[2, 3] == pytest.approx(-1)
    assert np.isfinite(fit.propagate(lambda p: p["w"][1] + p["w"][2])[1])
    assert "at its upper bound" in str(fit) and "not determined" in str(fit)


def test_data_are_read_as_users_give_them():
    gap = np.arange(30) % 7 == 3
    counts = np.round(100 * Y).astype(int)
    expected = by_scipy(np.arange(30)[~gap], counts[~gap], 100 * SIGMA[~gap], (300, 50, 9))[0]
    table = pd.DataFrame({"t": range(30), "y": pd.array(counts, "Int64"), "sigma": 100 * SIGMA})
    table.loc[gap, "y"] = pd.NA
    spellings = [
        (table.t, table.y, table.sigma),
        (list(range(30)), np.ma.array(counts, mask=gap), np.where(gap, 0, 100 * SIGMA).tolist()),
        (np.ma.array(range(30), mask=gap), counts, 100 * SIGMA),
        (range(30), table.y, table.sigma),
        (jnp.arange(30), jnp.array(counts), np.where(gap, np.nan, 100 * SIGMA)),
        (np.where(gap, np.nan, range(30)), np.where(gap, None, counts).tolist(), 100 * SIGMA),
    ]
    for data in spellings:
        fit = curve_fit(decay, {"a": counts.max(), "c": 0, "tau": 5}, *data)
        assert fit.dof == 23
        assert_close(fit.params, expected, 1e-6)


def test_a_global_fit_with_a_complex_part_and_an_outside_measurement_is_the_dense_solve():
    def model(p, t):
        return {"line": p[0] * t + p[1], "wave": (p[0] + 1j * p[2]) * t[:5], "known": p[1]}

    y = {"line": Y, "wave": normal(5) + 1j * normal(5, seed=1), "known": 3.0}
    fit = curve_fit(model, [1, 1, 1], T, y, {"line": SIGMA, "wave": 0.5, "known": 0.01})
    zero, unit = 0 * T[:5], np.eye(3)
    rows = np.vstack(
        [np.c_[T, T**0, 0 * T], np.c_[T[:5], zero, zero], np.outer(T[:5], unit[2]), unit[1]]
    )
    sigma = np.r_[SIGMA, [0.5] * 10, 0.01]
    rows, values = rows / sigma[:, None], np.r_[Y, y["wave"].real, y["wave"].imag, 3] / sigma
    assert fit.dof == 38
    assert_close(fit.params, np.linalg.lstsq(rows, values)[0])
    assert_close(fit.covariance, np.linalg.inv(rows.T @ rows))
    assert len(jaxcurv.plot.fit(fit).axes) == 8


def test_errors_keep_their_unit_where_squares_leave_float32():
    with jax.enable_x64(False):
        fit = curve_fit(decay, START | {"a": 1e-22, "c": 0.0}, T, 1e-22 * Y)
    errors = np.array(jax.tree.leaves(fit.errors), float) / [1e-22, 1e-22, 1]
    assert_close(errors, np.sqrt(np.diag(by_scipy(sigma=None)[1])), 1e-4)


def test_the_table_rounds_to_the_error_and_names_stay_text():
    def line(p, x):
        return 1e9 * p["<b>slope"] * x + p["offset"]

    fit = curve_fit(line, {"<b>slope": 1e-9, "offset": 0}, [9, 10, 11], [0.9, 3.2, 4.9], 0.2)
    assert str(fit).splitlines() == [
        "name      value",
        "<b>slope  2.00e-09 ± 1.4e-10",
        "offset    -17.0 ± 1.4",
        "χ²/dof = 1.5/1 = 1.5",
        "Strong correlations: <b>slope and offset, -0.997",
    ]
    assert "<b>" not in fit._repr_html_() and "&lt;b&gt;slope" in fit._repr_html_()
    assert "Not converged. It ran out" in str(curve_fit(decay, START, T, Y, SIGMA, max_steps=1))


def test_the_plot_has_the_curve_and_the_standardised_residuals():
    above, below = jaxcurv.plot.fit(curve_fit(decay, START, T, Y, SIGMA)).axes
    (line,), best = (x for x in above.lines if x.get_label() == "fit"), by_scipy()[0]
    assert len(line.get_xdata()) >= 400
    assert_close(line.get_ydata(), plain(line.get_xdata(), *best), 1e-6)
    assert_close(below.lines[-1].get_ydata(), (Y - plain(T, *best)) / SIGMA, 1e-5)


@pytest.mark.slow
def test_under_vmap_bad_data_fail_alone():
    ys, sigmas = np.stack([Y, Y, np.nan * Y, 2 * Y]), np.stack([SIGMA, -SIGMA, SIGMA, 2 * SIGMA])
    many = jax.jit(jax.vmap(lambda y, sigma: curve_fit(decay, START, T, y, sigma)))(ys, sigmas)
    assert many.converged.tolist() == [True, False, False, True] and "4 fits" in str(many)
    assert np.isnan(many.errors["a"][1:3]).all()
    one = curve_fit(decay, START, T, Y, SIGMA)
    assert_close(many.propagate(lambda p: p["a"])[1][3], 2 * one.errors["a"], 1e-7)
    assert_close([x[3] for x in many.interval("tau")], one.interval("tau"), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "loss", "least"), [(jax.jacfwd, "normal", 0.7), (jax.jacrev, "poisson", 0.0)]
)
def test_a_fit_and_its_errors_have_the_derivatives_of_finite_differences(mode, loss, least):
    def found(given):
        def model(p, t):
            return decay(p, t) + given[0] * t

        start, bounds = START | {"c": 1.0}, {"c": (least + given[1], None)}
        fit = curve_fit(model, start, T, Y * (1 + given[2] * T), loss=loss, bounds=bounds)
        return jnp.stack(jax.tree.leaves((fit.params, fit.errors, fit.chi_square)))

    given, steps, ends = np.array([0.02, 0.1, 0.05]), 1e-4 * np.eye(3), jax.jit(jax.vmap(found))
    expected = (ends(given + steps) - ends(given - steps)).T / 2e-4
    assert_close(jax.jit(mode(found))(given), expected, 1e-5)


@pytest.mark.slow
def test_an_ode_with_diffraxs_default_adjoint_gives_the_closed_forms_fit():
    def solved(p, t):
        term, saved = diffrax.ODETerm(lambda t, u, tau: -u / tau), diffrax.SaveAt(ts=t)
        problem = term, diffrax.Bosh3(), 0, 4, 0.02, p["a"], p["tau"]
        return diffrax.diffeqsolve(*problem, saveat=saved, max_steps=256, throw=False).ys + p["c"]

    fit, (best, covariance) = curve_fit(solved, START, T, Y, SIGMA), by_scipy()
    assert fit.converged
    assert_close((fit.params, fit.covariance), (best, covariance), 1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[:, None]}, r"y has the shape \(30, 1\), and the model's result has \(30,\)"),
        ({"y": {"a": Y}}, "y does not"),
        ({"y": np.nan * Y}, "y has no point"),
        ({"y": np.r_[np.inf, Y[1:]]}, r"y\[0\] is inf"),
        ({"y": ["a"] * 30}, "y does not read as an array of numbers"),
        ({"sigma": SIGMA[1:]}, r"sigma has the shape \(29,\)"),
        ({"sigma": SIGMA * (T[4] != T)}, r"sigma\[4\] is 0, and must be positive"),
        ({"sigma": -1}, "sigma is -1"),
        ({"y": Y - 1, "loss": "poisson"}, r"y\[\d+\] is -.*count cannot be negative"),
        ({"sigma": 1, "loss": "poisson"}, "Leave sigma out"),
        ({"loss": "huber"}, "Pass sigma"),
        ({"loss": "cauchy"}, "loss='cauchy' is not known"),
        ({"bounds": {"tua": (0, 1)}}, "bounds names 'tua'.*\n  a\n  c\n  tau"),
        ({"bounds": {"tau": (2, 3)}}, "tau starts outside"),
        ({"bounds": {"tau": 3}}, "bounds of tau is not a pair"),
        ({"frozen": {"tau": 2.5}}, "frozen gives tau the value 2.5"),
        ({"frozen": {"tau": 2}}, "frozen gives tau the value 2"),
        ({"bounds": [(0, 2), (1, 9)]}, "list of pairs"),
        ({"frozen": True}, "frozen selects every parameter"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        curve_fit(decay, START, **{"x": T, "y": Y} | changes)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", list(fits.MODELS)[:4], ids=lambda model: model.__name__)
def test_generated_fits_converge_truly_and_as_often_as_scipys(model):
    outcomes = [fits.check(seed, (model,)) for seed in range(24)]
    totals = {name: sum(x[name] for x in outcomes) for name in outcomes[0]}
    assert totals["falsely"] == 0 and totals["converged"] >= 20
    assert totals["best"] >= totals["SciPy's best"]


def test_a_height_of_zero_converges_only_if_the_peak_cannot_move():
    def peak(p, t):
        return p["height"] * jnp.exp(-((t - p["place"]) ** 2))

    problem, bounds = (peak, {"height": 1, "place": 2}, T, -Y), {"height": (0, None)}
    fit = curve_fit(*problem, bounds=bounds, frozen={"place": True})
    assert fit.converged and fit.params["height"] == 0
    fit = curve_fit(*problem, bounds=bounds)
    assert not fit.converged and fit.chi_square == pytest.approx(Y @ Y)


def test_an_integer_start_hides_no_error_of_the_model():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        curve_fit(lambda p, t: p[0] * t / max(p[1], 1e-9), [1, 1], T, Y)
    with pytest.raises(KeyError, match="tau"):
        curve_fit(decay, {"a": 1, "tua": 1, "c": 0}, T, Y)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model", [fits.two_decays, fits.two_lines], ids=lambda x: x.__name__)
def test_parts_with_one_start_are_told_apart(model):
    names, t = fits.MODELS[model].split(), 2.5 * T
    truth = {name: np.mean(fits.RANGES[name]) for name in names}
    start = {name: 5.0 if "place" in name else 1.0 for name in names}
    fit = curve_fit(model, start, t, model(truth, t), 0.01)
    assert fit.converged and fit.chi_square < 1e-12


def test_a_pickled_fit_has_its_intervals_whatever_became_of_the_data():
    fit = curve_fit(decay, START, T, y := Y.copy(), SIGMA)
    expected = fit.interval("tau")
    y[:] = 0
    restored = pickle.loads(pickle.dumps(fit))
    assert str(restored) == str(fit) and restored.interval("tau") == fit.interval("tau") == expected


@pytest.mark.slow
def test_an_interval_does_not_leap_over_a_pole():
    def uptake(p, s):
        return p["top"] * s / (p["k"] + s)

    s = np.linspace(0.2, 2, 10)
    y = uptake({"top": 10, "k": 9}, s)
    low, high = curve_fit(uptake, {"top": 5, "k": 5}, s, y, 0.1).interval("k", 2)
    shape = s / (low + s) / 0.1
    assert y @ y / 0.01 - (shape @ y / 0.1) ** 2 / (shape @ shape) == pytest.approx(4)
    assert 0 < low < 9 and high == np.inf


@pytest.mark.slow
def test_hubers_loss_is_fitted_from_where_every_point_is_an_outlier():
    y = plain(T, 3, 0.5, 1.5) + 1e-4 * normal(30) + (T[5] == T)
    fit = curve_fit(decay, START | {"c": -2.0}, T, y, 1e-4, loss="huber")
    assert fit.converged
    assert_close(fit.params, [3, 0.5, 1.5], 1e-3)


@pytest.mark.slow
def test_a_fit_through_a_solvers_loop_is_differentiated_or_the_remedy_is_named():
    def height(y, adjoint):
        def solved(p, t):
            term, saved = diffrax.ODETerm(lambda t, u, _: -u), diffrax.SaveAt(ts=t)
            problem = term, diffrax.Euler(), 0, 4, 0.5, p
            return diffrax.diffeqsolve(*problem, saveat=saved, adjoint=adjoint, throw=False).ys

        return curve_fit(solved, 1.0, np.arange(4.0), y).params

    shape = 0.25 ** np.arange(4)
    assert_close(jax.grad(height)(Y[:4], diffrax.ForwardMode()), shape / (shape @ shape))
    with pytest.raises(ValueError, match="adjoint=ForwardMode"):
        jax.eval_shape(jax.grad(lambda y: height(y, diffrax.RecursiveCheckpointAdjoint())), Y[:4])
