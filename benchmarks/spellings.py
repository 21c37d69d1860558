"""Times each spelling that is there only for XLA's sake, beside the plain one that it replaces.

    python -m benchmarks.spellings [name ...]

Each runs on work that it is meant for, with and without it, in alternating rounds from empty
caches. A time is the least of the rounds. One that gains nothing should be deleted.
"""

import argparse
import contextlib
import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from benchmarks import compile_time, many_shapes
from benchmarks.analysis import network, problems
from jaxcurv._tracing.evaluate import Evaluator

ROUNDS, SECONDS = 3, 1.0


def training(model):
    loss_fn, params, args = model()
    tx = jaxcurv.kfac(loss_fn, args)
    step = jax.jit(compile_time.training(tx, loss_fn, params, args)[0], donate_argnums=(0, 1))
    carry = [params, tx.init(params)]

    def run():
        carry[:] = step(*carry, *args)
        return carry

    return run


def classifier(shapes, count=128):
    data = jax.device_put(problems.examples(shapes, np.float32, count, 0))
    return network.loss_fn, jax.device_put(problems.weights(shapes, np.float32)), data


def estimate():
    loss_fn, params, data = classifier(problems.LARGE["cnn"])
    return functools.partial(jaxcurv.fisher_estimator(loss_fn, "exact"), params, *data)


def thin_convolution():
    loss_fn, params, data = classifier(((28, 28, 1), [(3, 3, 1, 16), (16, 10)]))
    return functools.partial(jaxcurv.ggn(loss_fn, params, *data), params)


def kernel():
    _, params, data = classifier(((40, 32), [(32, 64), (64, 10)]), 2048)
    return jaxcurv.jacobian(lambda p, x, y: network.logits(p, x).sum((1, 2)), params, *data).kernel


def start():
    loss_fn, params, args = many_shapes.graph_network()
    return functools.partial(jaxcurv.kfac(loss_fn, args).init, params)


def posterior():
    loss_fn, params, data = classifier(problems.LARGE["cnn"])
    return functools.partial(jaxcurv.laplace, loss_fn, params, *data, curvature="ekfac")


def graph():
    return training(many_shapes.graph_network)


def perceptron():
    return training(lambda: classifier(((1024,), [(1024, 10)]), 32))


# Each spelling's work, its place, and what stands there without it.
SPELLINGS = {
    "groups": (graph, "_core.kernels.groups", lambda xs, *_: [[i] for i in range(len(xs))]),
    "sums": (graph, "_core.kernels.LARGE", 0),
    "zeros": (start, "_core.kernels.zeros", jnp.zeros),
    "in_place": (perceptron, "optim.kfac.curvature._in_place", lambda new, old: new),
    "options": (posterior, "_core.kernels._UNTRANSFORMED", None),
    "channels_last": (estimate, "_tracing.channels_last._ChannelsLast", Evaluator),
    "by_shifts": (thin_convolution, "_tracing.channels_last._is_thin", lambda op: False),
    "products": (kernel, "_matrices.outer.products", lambda x, y: x @ y.T),
}


def times(work):
    """The seconds of the first call, and the median of those in the next second."""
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
        work, place, plain = SPELLINGS[name]
        found = []
        for context in [contextlib.nullcontext(), mock.patch(f"jaxcurv.{place}", plain)] * ROUNDS:
            with context:
                found.append(times(work))
        both = np.reshape(found, (ROUNDS, 2, 2)).min(0) * [1, 1000]
        cells = [f"{x:.2f} | {y:.2f} | {y / x:.2f}" for x, y in both.T]
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
