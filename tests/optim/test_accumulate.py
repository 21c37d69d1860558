import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxcurv import accumulate_gradients

accumulate = jax.jit(accumulate_gradients)
GRADS = {"w": np.float32([1, -2]), "layer": {"a": np.ones(3), "b": np.ones(2)}}


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.floats(-4, 4), st.floats(-4, 4))
def test_scales_and_adds_and_leaves_frozen_subtrees_out(buffer_scale, scale):
    old = np.float32([3, 5])
    new = accumulate({"w": old, "layer": None}, GRADS, buffer_scale, scale)
    assert_allclose(new["w"], buffer_scale * old + scale * GRADS["w"], atol=1e-5)
    assert new["layer"] is None


def test_a_zero_buffer_scale_overwrites_nan_and_infinity():
    buffer = {"w": np.float32([np.nan, np.inf]), "layer": None}
    for run in accumulate, accumulate_gradients:
        assert_array_equal(run(buffer, GRADS, 0.0, 2.0)["w"], [2, -4])


def test_the_buffer_keeps_its_dtype_and_is_rounded_once():
    new = accumulate(jnp.bfloat16(-256), np.float32(257))
    assert new.dtype == jnp.bfloat16
    assert new == 1


@pytest.mark.parametrize(
    ("buffer", "grads", "scale", "error", "message"),
    [
        ({"w": np.ones(1)}, {"w": np.ones(2)}, 1, ValueError, r"At w, grads has shape \(2,\)"),
        ({"w": np.ones(2)}, {"v": np.ones(2)}, 1, ValueError, "structure of buffer"),
        ({"w": np.ones(2)}, {"w": None}, 1, ValueError, "no array at w"),
        ({"w": np.ones(2)}, {"w": [np.ones(2)]}, 1, ValueError, "no array at w"),
        ({"w": np.ones(2, int)}, {"w": np.ones(2)}, 1, TypeError, "cannot hold a gradient"),
        (np.ones(2), np.ones(2), np.ones(2), ValueError, "scale has shape"),
    ],
)
def test_bad_input_is_named(buffer, grads, scale, error, message):
    with pytest.raises(error, match=message):
        accumulate_gradients(buffer, grads, scale=scale)
