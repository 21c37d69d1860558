"""Random sums of plain terms, held to dense autodiff: heads, where `programs` has layers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxcurv
from tests import spellings
from tests.dense_answers import assert_close, normal

# A term that is linear in `z` under these has the same Gauss-Newton matrix and Hessian.
CONVEX = [x for x in spellings.SPELLINGS if not x.startswith(("root", "several", "normal with"))]
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda z, d: lax.cond(d.mask.any(), f, lambda z, d: jnp.zeros(()), z, d),
    "scan": lambda f: (
        lambda z, d: lax.scan(lambda s, c: (s + f(c * z, d), None), 0.0, jnp.array([1.0, 0.5]))[0]
    ),
    "map": lambda f: lambda z, d: lax.map(lambda c: f(c * z, d), jnp.array([1.0, -0.5])).mean(),
    "vmap": lambda f: lambda z, d: jax.vmap(lambda c: f(c * z, d))(jnp.array([1.0, 2.0])).sum(),
}
OTHERS = {
    "nothing": lambda w, z: 0.0,
    "decay": lambda w, z: 0.3 * jnp.sum(w**2),
    "smoothness": lambda w, z: jnp.mean(jnp.diff(w, axis=0) ** 2),
    "quartic": lambda w, z: 0.1 * jnp.mean(z**4),
    "entropy": lambda w, z: 0.1 * jnp.mean(jax.nn.softmax(z) * jax.nn.log_softmax(z)),
}


def check(seed):
    """Raises unless all the known terms, and no others, are found in a random loss."""
    rng = np.random.default_rng(seed)

    def choose(options):
        return list(options)[rng.integers(len(options))]

    terms = []
    for _ in range(rng.integers(1, 4)):
        plain = choose(spellings.SPELLINGS[choose(CONVEX)][1:])
        terms.append((rng.uniform(0.1, 3), WRAPPERS[choose(WRAPPERS)](plain)))
    other, data = OTHERS[choose(OTHERS)], spellings.data(int(rng.integers(3, 7)), seed=seed)

    def known(w, z, d):
        return sum(weight * f(z, d) for weight, f in terms)

    def loss_fn(w, d):
        return known(w, z := d.x @ w, d) + other(w, z)

    with jax.enable_x64():
        w = normal(4, 3, seed=seed)
        dense = jax.jit(jax.hessian(lambda w: known(w, data.x @ w, data)))(w)
        assert_close(jaxcurv.ggn(loss_fn, w, data).to_dense(), dense, 1e-7)
        jaxcurv.describe(loss_fn, w, data, verify=True)
