"""Trains a deep autoencoder on Fashion-MNIST with Adam, then with K-FAC until it does as well."""

import argparse
import sys
from collections.abc import Sequence

import jax
import optax

import jaxcurv
from examples import fashion_mnist
from examples.training import init_mlp, mlp, train

SIZES = (784, 256, 128, 64, 16, 64, 128, 256, 784)
BATCH_SIZE = 512


def loss_fn(params, x):
    return jaxcurv.losses.sigmoid_binary_cross_entropy(mlp(params, x), x).sum(-1).mean()


@jax.jit
def error(params, x):
    """The squared error of a reconstruction, summed over its pixels."""
    return ((jax.nn.sigmoid(mlp(params, x)) - x) ** 2).sum(-1).mean()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_data_argument(parser)
    parser.add_argument("--seconds", type=float, default=20, help="Adam's time (default: 20)")
    args = parser.parse_args(argv)
    x, test_x = (fashion_mnist.load(s, args.data)[0].reshape(-1, 784) for s in ("train", "test"))
    params = init_mlp(jax.random.key(0), SIZES)

    def run(name: str, tx: optax.GradientTransformation, every: int, target: float) -> tuple:
        best = float("inf")
        for steps, seconds, trained in train(tx, loss_fn, params, (x,), BATCH_SIZE, every):
            best = min(best, float(error(trained, test_x)))
            print(f"{name:5} step {steps:5}, {seconds:5.1f} s: best test error {best:.3f}")
            if best <= target or seconds >= args.seconds:
                break
        return best, seconds

    target, adam_seconds = run("Adam", optax.adam(1e-3), 100, 0.0)
    best, seconds = run("K-FAC", jaxcurv.kfac(loss_fn, example_args=(x[:BATCH_SIZE],)), 10, target)
    outcome = "reached" if best <= target else "did not reach"
    print(f"In {seconds:.1f} s, K-FAC {outcome} the error that took Adam {adam_seconds:.1f} s.")


if __name__ == "__main__":
    try:
        main()
    except fashion_mnist.DataError as problem:
        sys.exit(str(problem))
