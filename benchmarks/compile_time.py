"""Times the tracing and compilation of a transformer's K-FAC step, beside Adam's step.

    python -m benchmarks.compile_time

The model is the race's, with its blocks unrolled or under `scan`. Every step is traced and
compiled once, from empty caches, and never run. Kernels that are the same count once, since XLA's
CPU compiles them once.
"""

import argparse
import re
import time

import jax
import jax.numpy as jnp
import optax

import jaxcurv
from benchmarks.race.tasks import layers

VOCABULARY, WIDTH, BATCH, LENGTH = 96, 64, 8, 64


def problem(depth, scanned):
    def init(key):
        params = layers.init_transformer(key, LENGTH, VOCABULARY, WIDTH, depth)
        if scanned:
            params["blocks"] = jax.tree.map(lambda *x: jnp.stack(x), *params["blocks"])
        return params | {"embedding": jnp.zeros((VOCABULARY, WIDTH))}

    def loss_fn(params, text, targets):
        x = params["embedding"][text] + params["position"]
        if scanned:
            x, _ = jax.lax.scan(lambda x, p: (layers.block(p, x, True), None), x, params["blocks"])
        else:
            for p in params["blocks"]:
                x = layers.block(p, x, True)
        logits = layers.dense(params["head"], layers.norm(params["norm"], x))
        return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return loss_fn, jax.eval_shape(init, jax.random.key(0)), (jnp.zeros((BATCH, LENGTH), int),) * 2


def training(tx, loss_fn, params, args):
    def step(params, state, *args):
        grads = jax.grad(loss_fn)(params, *args)
        updates, state = tx.update(grads, state, params, loss_args=args)
        return optax.apply_updates(params, updates), state

    return step, params, jax.eval_shape(tx.init, params), *args


def count_kernels(program: str) -> int:
    """The loop fusions of a compiled program that differ in more than their names."""
    program = re.sub(r", metadata=\{.*?\}|to_apply=%[\w.-]+", "", program)
    bodies = dict(re.findall(r"^(%[\w.-]+) \(.*\{\n((?:.+\n)+?)\}", program, re.M))

    def nameless(body):
        numbers = {}
        return re.sub(r"%[\w.-]+", lambda x: str(numbers.setdefault(x[0], len(numbers))), body)

    return len({nameless(bodies[x]) for x in re.findall(r"kLoop, calls=(%[\w.-]+)", program)})


def cost(f, *args):
    """The seconds to trace and lower `f`, those to compile it, and its kernels."""
    jax.clear_caches()
    start = time.perf_counter()
    lowered = jax.jit(f, donate_argnums=(0, 1)).lower(*args)
    traced = time.perf_counter()
    compiled = lowered.compile()
    return traced - start, time.perf_counter() - traced, count_kernels(compiled.as_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scanned", type=int, nargs="*", default=[4, 48], help="the depths")
    parser.add_argument("--unrolled", type=int, nargs="*", default=[2, 8], help="the depths")
    options = parser.parse_args()
    # The first compilation also starts the compiler.
    cost(*training(optax.adam(1e-3), *problem(1, scanned=True)))
    print(f"JAX {jax.__version__} on {jax.default_backend()}; seconds to trace + to compile")
    print("| blocks | Adam | kfac | ratio | Adam's kernels | kfac's kernels |")
    for form in "scanned", "unrolled":
        for depth in getattr(options, form):
            loss_fn, params, args = problem(depth, form == "scanned")
            optimizers = optax.adam(1e-3), jaxcurv.kfac(loss_fn, args)
            adam, kfac = costs = [cost(*training(tx, loss_fn, params, args)) for tx in optimizers]
            cells = [f"{depth}, {form}", *(f"{x[0]:.1f} + {x[1]:.1f}" for x in costs)]
            cells += f"{sum(kfac[:2]) / sum(adam[:2]):.1f}", str(adam[2]), str(kfac[2])
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
