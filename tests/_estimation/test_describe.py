import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcurv
from tests.dense_answers import blocks_of, l2


def test_parameters_without_curvature_have_their_reasons():
    def model(p, x):
        return (x @ p["w"] * lax.stop_gradient(p["frozen"]) + p["left_out"]) * p["count"]

    params = {"w": np.ones((2, 2)), "count": np.ones((), int)}
    params |= dict.fromkeys(["frozen", "left_out", "<unused>"], np.ones(2))
    wrt = {name: name != "left_out" for name in params}
    rows = blocks_of(l2(model), params, np.ones((3, 2)), wrt=wrt)
    assert {name: row["reason"] for name, row in rows.items() if row["block"] == "none"} == {
        "<unused>": "no marked or recognised loss depends on it",
        "count": "it is not floating point",
        "frozen": "no gradient reaches it",
        "left_out": "wrt leaves it out",
    }
    html = jaxcurv.describe(l2(model), params, np.ones((3, 2)))._repr_html_()
    assert "&lt;unused&gt;" in html
    assert "<unused>" not in html


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda p, x: (x + p["p"]) @ p["w"], (3, 4)),
        (lambda p, x: ((x.swapaxes(0, 1) + p["p"]) @ p["w"]).swapaxes(0, 1), (3, 1, 4)),
        (lambda p, x: jnp.broadcast_to(p["p"], (len(x), 4)) @ p["w"], (4,)),
        (lambda p, x: jnp.hstack([jnp.tile(p["p"], (len(x), 1, 1)), x]) @ p["w"], (1, 2, 4)),
    ],
)
def test_one_example_gets_the_blocks_of_many(model, shape):
    params = {"p": np.ones(shape), "w": np.ones((4, 2))}
    one, many = (blocks_of(l2(model), params, np.ones((n, 3, 4))) for n in (1, 5))
    assert one == many


def test_wide_layer_and_large_head_are_held_under_the_cap():
    shapes = {"table": (50_000, 512), "wide": (512, 16_384), "head": (16_384, 50_000)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    tokens = jax.ShapeDtypeStruct((8, 16), jnp.int32)

    def loss_fn(p, tokens):
        logits = jnp.tanh(p["table"][tokens] @ p["wide"]) @ p["head"]
        return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    rows = blocks_of(loss_fn, params, tokens)
    assert {name: row["factors"] for name, row in rows.items()} == {
        "table": "diag 50000 ⊗ 512×512",
        "wide": "512×512 ⊗ diag 16384",
        "head": "diag 16384 ⊗ diag 50000",
    }
    assert "50000 exceeds max_factor_size=4097" in rows["head"]["reason"]
    assert rows["wide"]["memory"] == "1.1 MiB"
    raised = blocks_of(loss_fn, params, tokens, max_factor_size=20_000)
    assert raised["wide"]["factors"] == "512×512 ⊗ 16384×16384"

    def factors(p, tokens):
        return jaxcurv.fisher_estimator(loss_fn)(p, tokens, key=jax.random.key(0)).factors

    # The logits alone take 26 MB, and a dense factor of the wide layer would take 1,074 MB.
    needs = jax.jit(factors).lower(params, tokens).compile().memory_analysis()
    assert needs.temp_size_in_bytes + needs.output_size_in_bytes < 400e6
