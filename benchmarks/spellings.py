"""Times each spelling that is there only for XLA's sake, beside the plain one that it replaces.

    python -m benchmarks.spellings [name ...]

Each runs on work that it is meant for, with and without it, in alternating rounds from empty
caches. A time is the least of the rounds. One that gains nothing should be deleted.
"""

import argparse
import contextlib
import functools
import importlib
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from benchmarks import compile_time, many_shapes
from benchmarks.analysis import network, problems

ROUNDS, SECONDS = 2, 1.0


def training(model):
    loss_fn, params, args = model()
    tx = jaxcurv.kfac(loss_fn, args)
    step = jax.jit(compile_time.training(tx, loss_fn, params, args)[0], donate_argnums=(0, 1))
    carry = [params, tx.init(params)]

    def run():
        carry[:] = step(*carry, *args)
        return carry

    return run


def classifier(name, count=128, first=None):
    shapes = first or problems.LARGE[name]
    data = jax.device_put(problems.examples(shapes, np.float32, count, 0))
    return network.loss_fn, jax.device_put(problems.weights(shapes, np.float32)), data


def estimate(name):
    loss_fn, params, data = classifier(name)
    return functools.partial(jaxcurv.fisher_estimator(loss_fn, "exact"), params, *data)


def thin_convolution():
    loss_fn, params, data = classifier("cnn", first=((28, 28, 1), [(3, 3, 1, 16), (16, 10)]))
    return functools.partial(jaxcurv.ggn(loss_fn, params, *data), params)


def natural_step():
    loss_fn, params, args = compile_time.equation()
    tx = jaxcurv.natural_gradient(loss_fn, args)
    return functools.partial(jax.jit(tx.update), params, tx.init(params), params, loss_args=args)


def kernel():
    _, params, data = classifier("mlp", 2048, ((40, 32), [(32, 64), (64, 10)]))
    f = lambda p, x, y: network.logits(p, x).sum((1, 2))  # noqa: E731
    return jaxcurv.jacobian(f, params, *data).kernel


def start():
    loss_fn, params, args = many_shapes.graph_network()
    return functools.partial(jaxcurv.kfac(loss_fn, args).init, params)


def posterior(name):
    loss_fn, params, data = classifier(name)
    return functools.partial(jaxcurv.laplace, loss_fn, params, *data, curvature="ekfac")


def graph():
    return training(many_shapes.graph_network)


def perceptron():
    return training(lambda: classifier("mlp", 32, ((1024,), [(1024, 10)])))


def row_sums(stacks):
    return jnp.concatenate([x.sum(range(1, x.ndim)) for x in stacks])


def diagonal(x):
    return x if x.ndim == 2 else jnp.diagonal(x, 0, 1, 2)


# Each spelling's place, what stands there without it, and its work.
SPELLINGS = {
    "once": ("_core.kernels.once", jnp.asarray, graph),
    "total": (
        "_core.kernels.total",
        lambda xs, power=1: sum(jnp.sum(abs(x) ** power) for x in xs),
        graph,
    ),
    "row_sums": ("_core.kernels.row_sums", row_sums, graph),
    "groups": ("_core.kernels.groups", lambda xs, *_: [[i] for i in range(len(xs))], graph),
    "diagonal": ("_core.linalg.diagonal", diagonal, perceptron),
    "in_place": ("optim.kfac.curvature._in_place", lambda new, old: new, perceptron),
    "zeros": ("_core.kernels.zeros", jnp.zeros, start),
    "options": ("_core.kernels._UNTRANSFORMED", None, lambda: posterior("cnn")),
    "finite": (
        "_matrices.health.finite",
        jax.jit(lambda tree: jax.tree.map(lambda x: jnp.isfinite(x).all(), tree)),
        lambda: estimate("mlp"),
    ),
    "channels_last": (
        "_tracing.channels_last._ChannelsLast",
        importlib.import_module("jaxcurv._tracing.evaluate").Evaluator,
        lambda: estimate("cnn"),
    ),
    "by_shifts": ("_tracing.channels_last._is_thin", lambda op: False, thin_convolution),
    "products": ("_matrices.outer.products", lambda x, y: x @ y.T, kernel),
    "p2": ("_matrices.outer.products", lambda x, y: x @ y.T, natural_step),
}


def times(work):
    """The seconds of the first call, and the mean of those in the next second."""
    jax.clear_caches()
    run, marks = work(), [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[1] < SECONDS:
        jax.block_until_ready(run())
        marks.append(time.perf_counter())
    return marks[1] - marks[0], np.median(np.diff(marks[1:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=SPELLINGS, metavar="name")
    print("| spelling | first call, s | without | ratio | later calls, ms | without | ratio |")
    for name in parser.parse_args().names:
        place, plain, work = SPELLINGS[name]
        found = []
        for context in [contextlib.nullcontext(), mock.patch(f"jaxcurv.{place}", plain)] * ROUNDS:
            with context:
                found.append(times(work))
        both = np.reshape(found, (ROUNDS, 2, 2)).min(0) * [1, 1000]
        cells = [f"{x:.1f} | {y:.1f} | {y / x:.2f}" for x, y in both.T]
        print("|", " | ".join([f"`{place.split('.', 1)[1]}`", *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
