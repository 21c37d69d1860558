"""How the optimizer's step grows with a model's sizes, and how it fares over a long, spoilt run."""

import argparse
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from examples.training import init_mlp, mlp

USUAL = {"width": 64, "depth": 4, "batch": 16, "length": 16}


def loss_fn(params, x, y):
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(mlp(params, x), y).mean()


def stepper(tx):
    def step(carry, batch):
        params, state = carry
        grads = jax.grad(loss_fn)(params, *batch)
        updates, state = optax.with_extra_args_support(tx).update(
            grads, state, params, loss_args=batch
        )
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=0)


def working_bytes(compiled: jax.stages.Compiled) -> int:
    """What a step needs beyond its arguments: temporaries, and outputs that reuse no input."""
    memory = compiled.memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def cost(build, width, depth, batch, length):
    """The seconds of a mean step and the bytes at the peak, for an MLP applied at each position."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(batch, length, width)).astype(np.float32)
    args = jax.device_put((x, rng.integers(10, size=(batch, length), dtype=np.int32)))
    params, tx = init_mlp(jax.random.key(0), (width,) * depth + (10,)), build(args)
    carry = params, tx.init(params)
    step = stepper(tx).lower(carry, args).compile()
    peak = sum(leaf.nbytes for leaf in jax.tree.leaves(carry)) + working_bytes(step)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(20):
            carry = step(carry, args)
        jax.block_until_ready(carry)
        times.append((time.perf_counter() - start) / 20)
    return np.array([min(times), peak])


def sizes() -> None:
    def kfac(args):
        return jaxcurv.kfac(loss_fn, args, statistics_period=10, inverse_period=20)

    def both(**changes):
        return np.array([cost(f, **USUAL | changes) for f in (kfac, lambda _: optax.adam(1e-3))])

    usual = both()
    print(f"Usual sizes {USUAL}: K-FAC {usual[0, 0] * 1e3:.2f} ms, {usual[0, 1] / 1e6:.2f} MB")
    print("| ten times the | K-FAC time | K-FAC memory | Adam time | Adam memory |")
    for name, size in USUAL.items():
        growth = (both(**{name: 10 * size}) / usual).ravel()
        print(f"| {name} | " + " | ".join(f"{x:.1f}×" for x in growth) + " |", flush=True)


def soak(steps: int) -> None:
    """Trains on fresh batches from a noisy teacher; in the spoilt run, one in fifty is bad."""

    def draw(rng, size):
        x = rng.normal(size=(size, 16)).astype(np.float32)
        return x, (np.sin(x[:, :4] + x[:, 4:8]) * 3 + rng.gumbel(size=(size, 4))).argmax(-1)

    held_out = draw(np.random.default_rng(1), 20_000)
    tx = jaxcurv.kfac(loss_fn, held_out)
    step = stepper(tx)
    for spoilt in False, True:
        rng, params = np.random.default_rng(0), init_mlp(jax.random.key(0), (16, 32, 32, 4))
        carry, peaks = (params, tx.init(params)), []
        for i in range(steps):
            x, y = draw(rng, 64)
            if spoilt and i % 50 == 0:
                x[0, :2] = (np.nan, np.inf, -np.inf)[i // 50 % 3]
            carry = step(carry, (x, y))
            if (i + 1) % (steps // 5) == 0:
                jax.block_until_ready(carry)
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        print(
            f"{'spoilt' if spoilt else 'clean'}: held-out loss "
            f"{loss_fn(carry[0], *map(jnp.asarray, held_out)):.4f}, {carry[1].skipped} steps "
            f"skipped, the process's peak MiB after each fifth: {peaks}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("sizes", "soak"))
    parser.add_argument("--steps", type=int, default=50_000, help="of the soak")
    arguments = parser.parse_args()
    sizes() if arguments.part == "sizes" else soak(arguments.steps)
