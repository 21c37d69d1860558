"""`describe(verify=True)` passes sound blocks, and raises where a proof is taken away."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcurv
from jaxcurv._layers import embedding, guards, linear
from jaxcurv._tracing import axes, graph, rules
from tests.dense_answers import arrays, l2, normal
from tests.programs import frozen, through_ref, with_jvp

PARAMS, X = arrays(s=(3,), w=(3, 3)), normal(3, 3, 3)


def shared_tap(*args, **kwargs):
    use = linear.linear_use(*args, **kwargs)
    return dataclasses.replace(use, tap=dataclasses.replace(use.tap, view=None))


# A model, what to replace so that a proof is skipped, and the parameter that is then wrong.
UNDONE = {
    "any scatter keeps the examples": (
        lambda p: jnp.zeros_like(X).at[np.array([1, 2, 0])].set(X * p["s"]),
        (axes, "RULES", axes.RULES | {"scatter": lambda op, index, axis: axis}),
        "s: its block does not rebuild each example's gradient",
    ),
    "any where keeps the weight": (
        lambda p: X @ frozen(p["w"], np.eye(3, dtype=bool)),
        (guards.Guards, "follow", lambda self, op, index, view: view),
        "w: its block does not rebuild the gradient",
    ),
    "slices of a table are one use": (
        lambda p: X + jnp.vstack([p["w"][:1], p["w"][1:]]),
        (embedding, "linear_use", shared_tap),
        "w: its block does not rebuild the gradient",
    ),
    "any rule is its function's derivative": (
        lambda p: with_jvp(lambda w: X @ w, 0.5)(p["w"]),
        (rules, "departures", lambda op, wrt: []),
        "w: its block does not rebuild the gradient",
    ),
    "nothing passes through a ref": (
        lambda p: through_ref(X @ p["w"]) + X @ p["w"],
        (graph, "_list_writers", lambda program: None),
        "w: its block does not rebuild the gradient",
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", UNDONE)
def test_verification_names_the_parameter_when_a_proof_is_skipped(name, monkeypatch):
    model, patch, message = UNDONE[name]
    monkeypatch.setattr(*patch)
    with pytest.raises(ValueError, match=f"autodiff:\n  {message}"):
        jaxcurv.describe(l2(model), PARAMS, verify=True)


def test_sound_model_passes_with_padding_batch_norm_half_precision_and_replicas():
    params = arrays(table=(4, 3), w=(3, 3), b=(3,), s=(3,), odd=(3, 3))
    tokens = np.array([[0, 1, 3], [2, 2, 0], [3, 1, 1]])

    def loss_fn(p, tokens):
        h = jax.nn.standardize(p["table"][tokens] @ p["w"] + p["b"], (0, 1)) * p["s"]
        logits = (h @ jnp.sin(p["odd"])).astype(jnp.bfloat16) @ p["table"].T.astype(jnp.bfloat16)
        losses = jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, tokens)
        return jax.lax.pmean(jnp.mean(losses * (tokens > 0)), "replicas")

    tables = [
        jaxcurv.describe(loss_fn, params, tokens, axis_name="replicas", verify=x) for x in (0, 1)
    ]
    assert tables[0] == tables[1]


def test_batch_that_cannot_be_checked_is_explained():
    loss_fn = l2(lambda w, x: x @ w)
    with pytest.raises(ValueError, match="Pass real arrays"):
        jaxcurv.describe(loss_fn, X[0], jax.ShapeDtypeStruct((3, 3), "float32"), verify=True)
    with pytest.raises(ValueError, match="not finite:\n  params"):
        jaxcurv.describe(loss_fn, X[0], X[0] * np.nan, verify=True)
