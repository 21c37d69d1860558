"""Outside `jit`, a result that is not finite names its block and a remedy."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcurv
from tests.dense_answers import arrays, l2, normal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

PARAMS, X = arrays(first=(2, 2), second=(2, 2)), normal(3, 2)
LOSS = l2(lambda p, x, y: jnp.sqrt(abs(x @ p["first"])) + y @ p["second"])
ESTIMATE = jaxcurv.fisher_estimator(LOSS, "empirical")


def test_factors_name_the_block_and_the_side():
    with pytest.warns(
        RuntimeWarning, match="finite:\n  first: the cotangents that reach it\nCheck"
    ):
        factors = ESTIMATE(PARAMS, 0 * X, X).factors
    with pytest.warns(RuntimeWarning, match="second: its layer's inputs"):
        ESTIMATE(PARAMS, X, X * 1e30)
    with pytest.warns(RuntimeWarning, match="blocks of these parameters are not finite:\n  first"):
        factors.solve(PARAMS, 0.1)


def test_solve_tells_a_singular_block_from_a_bad_vector():
    factors = ESTIMATE(PARAMS, X, 0 * X).factors
    assert np.isfinite(factors.solve(PARAMS, 0.1)["second"]).all()
    with pytest.warns(RuntimeWarning, match="parameters:\n  second\n.*larger damping"):
        factors.solve(PARAMS, 0.0)
    with pytest.warns(RuntimeWarning, match="v is not finite at these parameters:\n  first\n"):
        factors.solve(PARAMS | {"first": np.full((2, 2), np.nan)}, 0.1)


def test_iterative_solve_names_the_parameter_at_which_the_operator_is_not_finite():
    op = jaxcurv.hessian(lambda p: jnp.sqrt(p["bad"]) + p["good"] ** 2, {"bad": -1.0, "good": 1.0})
    with pytest.warns(RuntimeWarning, match="matrix is not finite at these parameters:\n  bad\nC"):
        assert not jaxcurv.spectrum.solve(op, {"bad": 1.0, "good": 1.0}, 0.1).converged
