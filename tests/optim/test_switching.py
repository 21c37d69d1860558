"""What a script that was written for AdamW gets wrong works, or fails with the remedy."""

import jax
import numpy as np
import optax
import pytest

import jaxcurv
from tests.optim.problems import X, Y, loss_fn
from tests.optional import has_nnx


@pytest.mark.parametrize("build", [jaxcurv.kfac, jaxcurv.natural_gradient])
def test_a_learning_rates_schedule_is_refused(build):
    with pytest.raises(ValueError, match=r"schedule peaks at 0\.01.*Divide"):
        build(loss_fn, (X, Y), schedule=optax.warmup_cosine_decay_schedule(0, 0.01, 100, 1000))
    build(loss_fn, (X, Y), schedule=optax.warmup_cosine_decay_schedule(0, 1.0, 10**5, 10**6))


@pytest.mark.slow
@pytest.mark.skipif(not has_nnx(), reason="Flax NNX does not import on this JAX.")
def test_nnx_takes_a_mask_of_its_state_and_a_loss_of_the_model_is_named():
    from flax import nnx

    model = nnx.Linear(X.shape[1], 2, rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)
    with pytest.raises(TypeError, match=r"nnx\.merge"):
        nnx.Optimizer(model, jaxcurv.kfac(lambda m, x: (m(x) ** 2).mean(), (X,)), wrt=nnx.Param)

    def of_state(params, x):
        return ((nnx.merge(graph, params)(x) - 1) ** 2).mean()

    frozen, before = jax.tree.map(lambda p: p.ndim > 1, params), np.array(model.kernel[...])
    optimizer = nnx.Optimizer(model, jaxcurv.kfac(of_state, (X,), frozen=frozen), wrt=nnx.Param)
    optimizer.update(model, jax.grad(of_state)(params, X), loss_args=(X,))
    assert (model.kernel[...] == before).all() and (model.bias[...] > 0).all()
