"""Large convolutions are summed a tile at a time, to the same factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcurv
from jaxcurv._layers import conv
from tests._layers.test_blocks import CONVOLUTIONS, check
from tests.dense_answers import arrays, assert_close, l2, normal


@pytest.fixture
def tiles(monkeypatch):
    """Tiles of two positions along each axis, so that odd lengths leave an overlap."""
    monkeypatch.setattr(
        conv, "_tile", lambda tap, cap: [min(2, n) for n in conv._positions(tap.op)]
    )


@pytest.mark.slow_after(1)
@pytest.mark.usefixtures("x64", "tiles")
@pytest.mark.parametrize(
    ("name", "sharing"),
    [("odd_layout", "expand"), ("dilated", "expand"), ("transposed", "expand"), ("1d", "reduce")],
)
def test_tiles_give_the_kronecker_block(name, sharing):
    image, kernel, layout, strides, padding, extra = CONVOLUTIONS[name]

    def layer(p, x):
        dilations = extra.get("lhs"), extra.get("rhs")
        y = lax.conv_general_dilated(x, p["w"], strides, padding, *dilations, layout)
        return jnp.moveaxis(y, [layout[2].index("N"), layout[2].index("C")], [0, -1]) + p["b"]

    params = arrays(w=kernel, b=(kernel[layout[1].index("O")],))
    check(layer, params, normal(*image), sharing=sharing)


def depthwise(w, x):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, x.shape[-1])


@pytest.mark.usefixtures("x64", "tiles")
def test_overlapping_tiles_count_each_row_once():
    x = normal(2, 5, 3, 2)
    estimate = jaxcurv.fisher_estimator(l2(depthwise), "empirical", rows="all")
    (block,) = estimate(normal(3, 3, 1, 2), x).factors.blocks.values()
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).reshape(30, 2, 9)
    assert block["rows"].tolist() == [30, 30]
    assert_close(block["a"], np.einsum("rsi,rsj->sij", patches, patches))


@pytest.mark.parametrize("sharing", ["expand", "reduce"])
def test_scratch_memory_is_a_few_images_whatever_the_window(sharing):
    w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(7, 7, 1, 96), (64, 56, 56, 96)])
    estimate = jaxcurv.fisher_estimator(l2(depthwise), "empirical", sharing=sharing)
    compiled = jax.jit(lambda w, x: estimate(w, x).factors).lower(w, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * x.size
