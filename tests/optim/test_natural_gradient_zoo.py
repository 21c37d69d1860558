"""Rows, norms, kernels and steps of the frameworks' models, beside dense autodiff in float64."""

import jax
import numpy as np
import pytest

import jaxcurv
from tests import zoo
from tests.dense_answers import assert_close, jacobian
from tests.optim.problems import flat

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo_equals_dense_autodiff(name):
    loss_fn, params, args = zoo.ZOO[name]()
    x, y = (a[:2].astype(float if a.dtype.kind == "f" else a.dtype) for a in args)
    params = jax.tree.map(lambda p: np.asarray(p, float), params)
    tx = jaxcurv.natural_gradient(loss_fn, (x, y), learning_rate=0.5, damping=0.01, momentum=0)

    @jax.jit
    def compute(params):
        J = jaxcurv.jacobian(loss_fn.apply, params, x)
        step, _ = tx.update(params, tx.init(params), params, loss_args=(x, y))
        return loss_fn.apply(params, x), J.rows(), J.squared_norms(), J.kernel(), step

    with jax.enable_x64():
        logits, rows, norms, kernel, step = jax.device_get(compute(params))
        dense = jacobian(lambda p: loss_fn.apply(p, x), params)
    rows = np.concatenate([r.reshape(*logits.shape, -1) for r in jax.tree.leaves(rows)], -1)
    assert_close(rows, dense)
    assert_close(norms, (dense**2).sum(-1))
    assert_close(kernel, np.tensordot(dense, dense, (-1, -1)))

    p = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))[..., None]
    root = np.sqrt(p / y.size) * (dense - (p * dense).sum(-2, keepdims=True))
    root = root.reshape(logits.size, -1)
    solution = flat(step) / -0.5
    assert_close(root.T @ (root @ solution) + 0.01 * solution, flat(params))
