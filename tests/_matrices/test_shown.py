"""Results and states print briefly, and their users' names stay text."""

import jax
import numpy as np
import pytest

import jaxcurv
from tests.dense_answers import normal

PARAMS, X = {"<b>": np.float32(normal(4, 30))}, np.float32(normal(8, 4))


def loss_fn(p, x):
    return ((x @ p["<b>"]) ** 2).mean()


@pytest.mark.parametrize("build", [jaxcurv.kfac, jaxcurv.scale_by_kfac, jaxcurv.natural_gradient])
def test_a_state_prints_its_numbers_and_the_shapes_of_its_arrays(build):
    tx = build(loss_fn, (X,))
    state = tx.init(PARAMS)
    assert len(repr(state)) < 600 and "count=0, skipped=0" in repr(state)
    assert "count=int32[]" in repr(jax.eval_shape(tx.init, PARAMS))
    assert "<b>" not in state._repr_html_() and "skipped" in state._repr_html_()


def test_a_minimum_and_its_posterior_show_their_values():
    def square(p):
        return (p["<b>"] - 2.5) ** 2

    found = jaxcurv.minimize(square, {"<b>": 0.0})
    assert "params={<b>: 2.5}" in repr(found) and "reason=It converged" in repr(found)
    for result in found, jaxcurv.laplace(square, found.params):
        assert "&lt;b&gt;: 2.5" in result._repr_html_() and "<b>" not in result._repr_html_()
