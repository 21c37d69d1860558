"""Weights and data in NumPy, for both libraries' processes.

A layer is `{"w": weight, "b": bias}`. A filter is (height, width, inputs, outputs), with padding 1,
and stride 2 after the first. ReLUs come between layers, and a mean over positions after filters.
"""

import numpy as np

# The shape of one input, and of each weight.
SMALL = {
    "mlp": ((6,), [(6, 8), (8, 7), (7, 3)]),
    "cnn": ((6, 6, 2), [(3, 3, 2, 4), (3, 3, 4, 5), (5, 3)]),
}
LARGE = {
    "mlp": ((784,), [(784, 128), (128, 128), (128, 10)]),
    "cnn": ((28, 28, 1), [(3, 3, 1, 16), (3, 3, 16, 32), (3, 3, 32, 64), (64, 10)]),
}


def weights(network, dtype, bias=True):
    rng = np.random.default_rng(0)
    layers = []
    for shape in network[1]:
        w = rng.standard_normal(shape) * (2 / np.prod(shape[:-1])) ** 0.5
        b = 0.1 * rng.standard_normal(shape[-1])
        layers.append({"w": w.astype(dtype)} | ({"b": b.astype(dtype)} if bias else {}))
    return layers


def examples(network, dtype, count, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, *network[0]), dtype)
    return x, rng.integers(network[1][-1][-1], size=count)


def batches(arrays, size):
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, len(arrays[0]), size)]
