"""Times the wait for the first step, beside Adam's.

    python -m benchmarks.compile_time [--model transformer | mlp | shapes | equation | terms]

Every step is traced and compiled once, from empty caches. Kernels that are the same count once,
since XLA's CPU compiles them once. The race's transformer and a residual MLP have their blocks
unrolled or under `scan`. The models of many shapes also run `tx.init` outside `jit`, and 200 steps.
"terms" times the reading of a plain loss with weight decay, as a share of tracing a step.
"""

import argparse
import functools
import re
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from benchmarks import many_shapes
from benchmarks.race.tasks import layers
from examples.equations import EQUATIONS
from jaxcurv._tracing.terms import read_terms

VOCABULARY, WIDTH, BATCH, LENGTH = 96, 64, 8, 64
STEPS = 200


def through(block, blocks, x):
    """Applies a list of blocks in turn, or scans over stacked ones."""
    if isinstance(blocks, list):
        return functools.reduce(lambda x, p: block(p, x), blocks, x)
    return jax.lax.scan(lambda x, p: (block(p, x), None), x, blocks)[0]


def mlp(depth, scanned):
    def block(p, x):
        return x + jnp.tanh(jax.nn.standardize(x @ p["w"] + p["b"]) * p["scale"])

    def loss_fn(params, x, y):
        logits = through(block, params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    shapes = {"w": (WIDTH, WIDTH), "b": (WIDTH,), "scale": (WIDTH,)}
    one = {name: jnp.ones((depth,) * scanned + shape) for name, shape in shapes.items()}
    return loss_fn, one if scanned else [one] * depth, (jnp.ones((32, WIDTH)), jnp.zeros(32, int))


def transformer(depth, scanned):
    def init(key):
        params = layers.init_transformer(key, LENGTH, VOCABULARY, WIDTH, depth)
        if scanned:
            params["blocks"] = jax.tree.map(lambda *x: jnp.stack(x), *params["blocks"])
        return params | {"embedding": jnp.zeros((VOCABULARY, WIDTH))}

    def loss_fn(params, text, targets):
        x = params["embedding"][text] + params["position"]
        x = through(functools.partial(layers.block, causal=True), params["blocks"], x)
        logits = layers.dense(params["head"], layers.norm(params["norm"], x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return loss_fn, jax.eval_shape(init, jax.random.key(0)), (jnp.zeros((BATCH, LENGTH), int),) * 2


def equation():
    poisson, key = EQUATIONS["poisson2"], jax.random.key(0)
    return poisson.loss, poisson.init(key), poisson.sample(key)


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


# Each model, with its depths under `scan`, and unrolled.
MODELS = {"transformer": (transformer, (4, 48), (2, 8)), "mlp": (mlp, (5, 50), (5, 50))}


def depths(model, scanned, unrolled):
    print("| blocks | Adam | kfac | ratio | Adam's kernels | kfac's kernels |")
    for depth, form in [(n, "scanned") for n in scanned] + [(n, "unrolled") for n in unrolled]:
        loss_fn, params, args = model(depth, form == "scanned")
        optimizers = optax.adam(1e-3), jaxcurv.kfac(loss_fn, args)
        adam, kfac = costs = [cost(*training(tx, loss_fn, params, args)) for tx in optimizers]
        cells = [f"{depth}, {form}", *(f"{x:.1f} + {y:.1f}" for x, y, _ in costs)]
        cells += f"{sum(kfac[:2]) / sum(adam[:2]):.1f}", str(adam[2]), str(kfac[2])
        print("|", " | ".join(cells), "|", flush=True)


def first_steps(tx, loss_fn, params, args):
    """The seconds from `tx.init` to the end of the first step, and the later steps' mean in ms."""
    step = jax.jit(training(tx, loss_fn, params, args)[0], donate_argnums=(0, 1))
    params = jax.tree.map(jnp.copy, params)
    jax.clear_caches()
    start = time.perf_counter()
    carry = jax.block_until_ready(step(params, tx.init(params), *args))
    first = time.perf_counter()
    for _ in range(STEPS - 1):
        carry = jax.block_until_ready(step(*carry, *args))
    return first - start, 1000 * (time.perf_counter() - first) / (STEPS - 1)


def waits(models, optimizer):
    print(f"| model | AdamW, s | {optimizer.__name__}, s | ratio | AdamW, ms | ours, ms | ratio |")
    for name, (loss_fn, params, args) in models.items():
        optimizers = optax.adamw(1e-3), optimizer(loss_fn, args)
        pairs = zip(*(first_steps(tx, loss_fn, params, args) for tx in optimizers), strict=True)
        cells = [f"{x:.1f} | {y:.1f} | {y / x:.1f}" for x, y in pairs]
        print("|", " | ".join([name, *cells]), "|", flush=True)


def with_decay(loss_fn):
    return lambda p, *args: (
        loss_fn(p, *args) + 1e-4 * sum(jnp.sum(x**2) for x in jax.tree.leaves(p))
    )


def tracing(optimizer, loss_fn, params, args):
    """The seconds to trace and lower a step, and those of them that go to reading the terms."""
    step, *operands = training(optimizer(loss_fn, args), loss_fn, params, args)
    spent = []

    def timed(*args):
        start = time.perf_counter()
        found = read_terms(*args)
        spent.append(time.perf_counter() - start)
        return found

    jax.clear_caches()
    with mock.patch("jaxcurv._tracing.reading.read_terms", timed):
        start = time.perf_counter()
        jax.jit(step).lower(*operands)
        return time.perf_counter() - start, sum(spent)


def reading(repeats=5):
    print("| model | optimizer | tracing, s | reading the terms, s | share |")
    cases = [("transformer, 8 blocks", jaxcurv.kfac, transformer(8, False))]
    cases += [("MLP, 50 blocks", jaxcurv.kfac, mlp(50, False))]
    cases += [("Poisson", jaxcurv.natural_gradient, equation())]
    for name, optimizer, (loss_fn, params, args) in cases:
        runs = [tracing(optimizer, with_decay(loss_fn), params, args) for _ in range(repeats)]
        whole, own = np.median(runs, 0)
        print(f"| {name} | {optimizer.__name__} | {whole:.2f} | {own:.3f} | {own / whole:.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", choices=[*MODELS, "shapes", "equation", "terms"], default="transformer"
    )
    model = parser.parse_args().model
    # The first compilation also starts the compiler.
    cost(*training(optax.adam(1e-3), *mlp(1, scanned=True)))
    print(f"JAX {jax.__version__} on {jax.default_backend()}")
    if model == "shapes":
        waits({"U-Net": many_shapes.unet(), "graph": many_shapes.graph_network()}, jaxcurv.kfac)
    elif model == "equation":
        waits({"Poisson": equation()}, jaxcurv.natural_gradient)
    elif model == "terms":
        reading()
    else:
        depths(*MODELS[model])


if __name__ == "__main__":
    main()
