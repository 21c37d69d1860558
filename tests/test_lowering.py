"""Every jitted entry point lowers for accelerators, stays on them, and keeps its precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcurv
from jaxcurv import batch_norm, gru, spectrum
from tests.optim.problems import PARAMS, X, Y, loss_fn, stepper

KEY = np.uint32([0, 0])


def products(p):
    def f(p):
        return loss_fn(p, X, Y)

    return jaxcurv.gradients(f, p), jaxcurv.Lop(f, p, 1.0), jaxcurv.Rop(f, p, p)


def estimator(p):
    out = jaxcurv.fisher_estimator(loss_fn, compute_params_stats=True)(p, X, Y, key=KEY)
    f = out.factors
    return out, f @ p, f.solve(p, 0.1, factored=True), f.logdet(0.1), f.sample(KEY, 0.1), f.trace()


def ekfac(p):
    return jaxcurv.ekfac(loss_fn, p, X, Y).solve(p, 0.1)


def optimizers(p):
    both = jaxcurv.kfac(loss_fn, (X, Y)), jaxcurv.scale_by_kfac(loss_fn, (X, Y))
    return [stepper(tx)((p, tx.init(p)), (X, Y)) for tx in both]


def natural_gradient(p):
    tx = jaxcurv.natural_gradient(loss_fn, (X, Y))
    return stepper(tx)((p, tx.init(p)), (X[:4], Y[:4]))


def operators(p):
    return [op(loss_fn, p, X, Y) @ p for op in (jaxcurv.hessian, jaxcurv.ggn, jaxcurv.fisher)]


def spectra(p):
    op, key = jaxcurv.ggn(loss_fn, p, X, Y), jax.random.key(0)
    found = spectrum.eigenpairs(op, key), spectrum.solve(op, p, 0.1)
    return found, spectrum.trace(op, key), spectrum.diagonal(op, key), spectrum.density(op, key)


def fit(p):
    curve = jaxcurv.curve_fit(lambda a, x: jnp.exp(a * x), 1.0, X, X).interval("params")
    return jaxcurv.minimize(loss_fn, p, X, Y, bounds=(-9.0, 9.0)), curve


def analyses(p):
    def each(p, x, y):
        return jax.vmap(lambda x, y: loss_fn(p, x[None], y[None]))(x, y)

    posteriors = [jaxcurv.laplace(loss_fn, p, X, Y, curvature=x) for x in ("kfac", "full")]
    options = {"curvature": posteriors[0].curvature, "damping": 0.1}
    scores = jaxcurv.influence(each, p, (X, Y), (X, Y), **options)
    return [x.std(1.0) for x in posteriors], scores, jaxcurv.jacobian(each, p, X, Y).kernel()


def recurrent(p):
    params, xs = gru.init(KEY, 6, 3, 2, bidirectional=True), p["w"].reshape(2, 2, 6)
    ys, h = gru.apply(params, xs, lengths=np.int32([1, 2]))
    grads = gru.backward(params, xs, None, ys, h)[0]
    return jaxcurv.accumulate_gradients(params, grads)


def normalisation(p):
    params, stats = batch_norm.init(6)

    def forward(stats, x):
        return batch_norm.apply(params, stats, x)[1]

    return jaxcurv.update_bn_stats(forward, stats, [p["w"], p["w"]], 2, "population")


def lowered(f, platform, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "f",
    [
        *(products, estimator, ekfac, optimizers, natural_gradient),
        *(operators, spectra, fit, analyses, recurrent, normalisation),
    ],
)
def test_lowers_without_a_host_callback(f):
    traced = jax.jit(f).trace(PARAMS)
    for platform in "cuda", "tpu":
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.search("callback|lapack|stablehlo.(send|recv|infeed|outfeed)", program)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_only_the_models_own_products_may_run_at_low_precision(platform):
    def loss(p, x):
        """Its products ask for HIGH, so that any left at the default are the library's."""
        x = jnp.matmul(p["table"][x], p["w"], precision="high") + p["b"]
        x = lax.conv(x, p["filter"], (1,), "SAME", precision="high")
        return jaxcurv.losses.l2_loss(x).mean()

    def everything(p, x):
        tx, f = jaxcurv.kfac(loss, (x,)), jaxcurv.fisher_estimator(loss)(p, x, key=KEY).factors
        corrected = jaxcurv.ekfac(loss, p, x, mode="empirical")
        others = jaxcurv.kfac(loss, (x,), block_size=2), jaxcurv.natural_gradient(loss, (x,))
        steps = [stepper(one, loss)((p, one.init(p)), (x,)) for one in (tx, *others)]
        posterior = jaxcurv.laplace(loss, p, x, curvature="kfac").log_evidence(1.0)
        return steps, f @ p, f.solve(p, 0.1), corrected @ p, posterior

    shapes = {"table": (5, 3), "w": (3, 4), "b": (4,), "filter": (2, 6, 3)}
    params = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    program = lowered(everything, platform, params, np.zeros((2, 6), np.int32))
    products = re.findall(r"stablehlo.(?:dot_general|convolution).*", program)
    assert sum("HIGHEST" in line for line in products) > 10
    assert [line for line in products if "HIGH" not in line] == []
