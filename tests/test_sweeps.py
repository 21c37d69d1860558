"""The inverse of positive definite matrices, across the widths at which it changes its blocks."""

import re

import jax
import numpy as np
import pytest

from jaxcurv._core import sweeps
from jaxcurv.optim.kfac.inverses import shifted

inverse = jax.jit(sweeps.inverse)


def grams(count, width, rows):
    x = np.random.default_rng(width).normal(size=(count, rows, width)) + 1
    return x.mT @ x


@pytest.mark.parametrize(("count", "width"), [(1, 1), (2, 26), (1, 27), (3, 52), (2, 100)])
def test_inverses_match_numpy_whatever_the_rows_scales(x64, count, width):
    matrices, scales = grams(count, width, 2 * width), np.logspace(-6, 6, width)
    found = inverse(matrices * np.outer(scales, scales)) * np.outer(scales, scales)
    np.testing.assert_allclose(found, np.linalg.inv(matrices), rtol=1e-7, atol=1e-12)


def test_a_matrix_that_is_singular_but_for_its_rounding_error_has_a_definite_inverse():
    matrices = shifted(np.float32(grams(3, 100, 20)), np.full((3, 1), 1e-30), np.ones((3, 1)))
    found, exact = np.float64(inverse(matrices)), np.linalg.inv(np.float64(matrices))
    assert np.linalg.eigvalsh(found).min() > 0
    np.testing.assert_allclose(found, exact, atol=0.05 * exact.max())


@pytest.mark.parametrize("place", [0, 50, 99])
@pytest.mark.parametrize("entry", [-1, np.nan])
def test_one_bad_pivot_spoils_all_of_its_own_inverse_and_no_other(place, entry):
    matrices = np.float32(grams(3, 100, 200))
    matrices[1, place, place] = entry
    assert np.isnan(inverse(matrices)).mean((1, 2)).tolist() == [0, 1, 0]


def test_the_derivative_is_that_of_an_inverse(x64):
    matrices, change = grams(1, 40, 80), grams(1, 40, 3)
    slope = jax.jit(jax.grad(lambda t: inverse(matrices + t * change).sum()))(0.0)
    exact = np.linalg.inv(matrices)
    np.testing.assert_allclose(slope, -(exact @ change @ exact).sum(), rtol=1e-9)


def test_a_cpu_solves_no_triangle_that_would_start_the_threads_of_openblas():
    text = inverse.trace(np.float32(grams(1, 500, 1))).lower(lowering_platforms=("cpu",)).as_text()
    (width,) = set(re.findall(r"trsm.*-> tensor<(\d+)x", text))
    assert int(width) ** 2 < 1024
