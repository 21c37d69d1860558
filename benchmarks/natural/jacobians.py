"""Per-example gradient norms and the neural tangent kernel, beside `vmap(grad)` and a product.

    python -m benchmarks.natural.jacobians

The two alternate, and must agree. Time is the median call's, compilation apart. Memory is what XLA
reserves for the program's temporary values and its result.
"""

import argparse
import itertools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from benchmarks.race.tasks import layers
from examples.training import init_mlp, mlp

RNG = np.random.default_rng(0)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def normal(*shape, scale=1.0):
    return scale * RNG.standard_normal(shape, np.float32)


def perceptron():
    def losses(params, x, y):
        return cross_entropy(mlp(params, x), y)

    params = init_mlp(jax.random.key(0), (256, 256, 256, 10))
    return losses, params, normal(1024, 256), RNG.integers(10, size=1024)


def convolutional():
    def losses(params, x, y):
        for i, (w, b) in enumerate(params["filters"]):
            stride, layout = [2 if i else 1] * 2, ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, w, stride, "SAME", None, None, layout) + b
            )
        return cross_entropy(x.mean((1, 2)) @ params["head"], y)

    widths = itertools.pairwise((3, 16, 32, 64))
    filters = [(normal(3, 3, i, o, scale=(4 * i) ** -0.5), normal(o, scale=0.1)) for i, o in widths]
    params = {"filters": filters, "head": normal(64, 10, scale=0.1)}
    return losses, params, normal(256, 28, 28, 3), RNG.integers(10, size=256)


def transformer():
    def losses(params, x, y):
        features = layers.transformer(params, params["table"][x], causal=True)
        return cross_entropy(layers.dense(params["head"], features), y).mean(1)

    params = jax.jit(lambda key: layers.init_transformer(key, 32, 512))(jax.random.key(0))
    params["table"] = normal(512, 64, scale=0.1)
    return losses, params, *RNG.integers(512, size=(2, 128, 32))


MODELS = {model.__name__: model for model in (perceptron, convolutional, transformer)}


def programs(losses, method):
    def ours(params, *batch):
        return getattr(jaxcurv.jacobian(losses, params, *batch), method)()

    def plain(params, *batch):
        one = jax.grad(lambda params, x, y: losses(params, x[None], y[None])[0])
        rows = [
            x.reshape(len(x), -1)
            for x in jax.tree.leaves(jax.vmap(one, (None, 0, 0))(params, *batch))
        ]
        return sum(x @ x.T if method == "kernel" else jnp.sum(x**2, 1) for x in rows)

    return ours, plain


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    for name in args.models:
        losses, *inputs = MODELS[name]()
        inputs = jax.device_put(inputs)
        for method in ("squared_norms", "kernel"):
            both = [jax.jit(f).lower(*inputs).compile() for f in programs(losses, method)]
            found, expected = (f(*inputs) for f in both)
            np.testing.assert_allclose(found, expected, atol=1e-3 * float(expected.max()))
            times = [], []
            for _, (f, own) in itertools.product(range(args.rounds), zip(both, times, strict=True)):
                # This first call waits for the other program's memory to be given back.
                f(*inputs).block_until_ready()
                start = time.perf_counter()
                f(*inputs).block_until_ready()
                own.append(1e3 * (time.perf_counter() - start))
            ours, plain = map(statistics.median, times)
            sizes = [f.memory_analysis() for f in both]
            held, needed = ((x.temp_size_in_bytes + x.output_size_in_bytes) / 2**20 for x in sizes)
            print(
                f"{name:14}{method:14}{ours:7.1f} ms beside {plain:7.1f} ({plain / ours:5.1f}×) "
                f"{held:7.1f} MiB beside {needed:7.1f} ({needed / held:5.1f}×)",
                flush=True,
            )


if __name__ == "__main__":
    main()
