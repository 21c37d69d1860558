"""Times the tracing and compilation of the estimator and of a K-FAC step, beside Adam's step.

    python benchmarks/compile_time.py

Each layer is a dense map, a layer norm and a tanh, with a residual connection. Every step is
traced and compiled once, from empty caches, and never run.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import optax

import jaxcurv

WIDTH, BATCH = 64, 32


def layer(x, p):
    return x + jnp.tanh(jax.nn.standardize(x @ p["w"] + p["b"]) * p["scale"]), None


def problem(depth, scanned):
    stack = (depth,) if scanned else ()
    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,), "scale": (WIDTH,)}
    one = {name: jnp.ones(stack + shape) for name, shape in shapes.items()}

    def loss_fn(params, x, y):
        if scanned:
            x, _ = jax.lax.scan(layer, x, params)
        else:
            for p in params:
                x, _ = layer(x, p)
        return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(x, y).mean()

    args = jnp.ones((BATCH, WIDTH)), jnp.zeros(BATCH, int)
    return loss_fn, one if scanned else [one] * depth, args


def training(tx, loss_fn, params, args):
    def step(params, state, *args):
        grads = jax.grad(loss_fn)(params, *args)
        updates, state = tx.update(grads, state, params, loss_args=args)
        return optax.apply_updates(params, updates), state

    return step, params, jax.eval_shape(tx.init, params), *args


def estimating(loss_fn, params, args):
    estimate = jaxcurv.fisher_estimator(loss_fn)
    return lambda key, *args: estimate(*args, key=key), jax.random.key(0), params, *args


def seconds(f, *args):
    """The time to trace and lower `f`, and the time to compile it."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = jax.jit(f).lower(*args)
    traced = time.perf_counter()
    lowered.compile()
    return traced - start, time.perf_counter() - traced


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depths", type=int, nargs="+", default=[5, 50])
    depths = parser.parse_args().depths
    # The first compilation also starts the compiler.
    seconds(*training(optax.adam(1e-3), *problem(1, scanned=True)))
    print(f"JAX {jax.__version__} on {jax.default_backend()}; seconds to trace + to compile")
    print("| layers | Adam's step | `fisher_estimator` | K-FAC's step |\n| --- | --- | --- | --- |")
    for scanned in (True, False):
        for depth in depths:
            loss_fn, params, args = problem(depth, scanned)
            times = [
                seconds(*training(optax.adam(1e-3), loss_fn, params, args)),
                seconds(*estimating(loss_fn, params, args)),
                seconds(*training(jaxcurv.kfac(loss_fn, args), loss_fn, params, args)),
            ]
            cells = [f"{a:.1f} + {b:.1f} ({(a + b) / sum(times[0]):.1f}×)" for a, b in times]
            name = f"{depth}, {'scanned' if scanned else 'unrolled'}"
            print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
