import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import jaxcurv
from jaxcurv import plot
from jaxcurv.spectrum import Density
from tests.dense_answers import assert_close, l2, normal

matplotlib.use("Agg")
NAME = r"$\<b>$"
X, PARAMS = normal(9, 4), {NAME: normal(4, 2)}
loss_fn = l2(lambda p, x: x @ p[NAME])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def factors():
    return jaxcurv.fisher_estimator(loss_fn, "exact")(PARAMS, X).factors


def images(figure):
    figure.canvas.draw()
    return [image.get_array() for ax in figure.axes for image in ax.images]


def test_heat_maps_show_the_factors_under_any_name(factors):
    assert_close(images(plot.factors(factors)), [X.T @ X / 9, 9 * np.eye(2)], 1e-5)


def test_a_diagonal_factor_is_a_curve():
    factors = jaxcurv.fisher_estimator(loss_fn, "exact", max_factor_size=3)(PARAMS, X).factors
    assert_close(plot.factors(factors).axes[0].lines[0].get_ydata(), (X**2).mean(0), 1e-5)


def test_matrices_stand_side_by_side_with_their_error(factors):
    figure = plot.matrices({"K-FAC": factors, "larger": 1.5 * jaxcurv.ggn(loss_fn, PARAMS, X)})
    dense = np.kron(X.T @ X, np.eye(2))
    assert_close(images(figure), [dense, 1.5 * dense], 1e-5)
    assert figure.axes[1].get_title() == "larger\n50% error"


@pytest.mark.parametrize("nodes", [[-1.0, 3.0], [0.0, 0.0]])
def test_spectrum_is_a_density_with_the_right_mean(nodes):
    figure = plot.spectrum({NAME: Density(np.array(nodes), np.array([0.25, 0.75]))})
    figure.canvas.draw()
    x, y = figure.axes[0].lines[0].get_data()
    moments = np.trapezoid([y, x * y], x)
    np.testing.assert_allclose(moments, [1, np.dot(nodes, [0.25, 0.75])], atol=1e-4)


def test_tables_escape_names(factors):
    for shown in factors, factors.eigh(), jaxcurv.describe(loss_fn, PARAMS, X):
        assert "&lt;b&gt;" in shown._repr_html_() and "<b>" not in shown._repr_html_()


def test_bad_input_is_explained(factors, monkeypatch):
    with pytest.raises(ValueError, match="not a Kronecker block"):
        plot.factors(factors, ["w"])
    with pytest.raises(TypeError, match="map each label"):
        plot.matrices(factors)
    with pytest.raises(ValueError, match="max_size=4"):
        plot.matrices({"K-FAC": factors}, max_size=4)
    with pytest.raises(ValueError, match="NaN"):
        plot.spectrum({"broken": Density(np.array([np.nan]), np.ones(1))})
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxcurv\[plot\]"):
        plot.factors(factors)
