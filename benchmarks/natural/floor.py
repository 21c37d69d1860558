"""A step of `natural_gradient` beside its floor: the kernel's product, and its Cholesky factor.

python -m benchmarks.natural.floor helmholtz poisson5 kovasznay burgers allen_cahn
"""

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import optax

import jaxcurv
from examples.equations import EQUATIONS


def milliseconds(f, *args):
    start = time.perf_counter()
    jax.block_until_ready([f(*args) for _ in range(10)])
    return 100 * (time.perf_counter() - start)


def compare(equation):
    params, batch = equation.init(jax.random.key(0)), equation.sample(jax.random.key(1))
    tx = jaxcurv.natural_gradient(equation.loss, batch)

    @jax.jit
    def step(params, state, batch):
        grads = jax.grad(equation.loss)(params, *batch)
        updates, state = tx.update(grads, state, params, loss_args=batch)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def floor(rows):
        return jnp.linalg.cholesky(rows @ rows.T)

    shape = sum(equation.points) * equation.outputs, optax.tree.size(params)
    calls = (
        (step, params, tx.init(params), batch),
        (floor, jax.random.normal(jax.random.key(2), shape)),
    )
    times = [[milliseconds(*call) for call in calls] for _ in range(10)]
    return map(statistics.median, zip(*times[1:], strict=True))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        own, least = compare(EQUATIONS[name])
        print(
            f"{name:15} step {own:.1f} ms, floor {least:.1f} ms, ratio {own / least:.1f}",
            flush=True,
        )
