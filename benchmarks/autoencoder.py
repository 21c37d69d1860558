"""Times `kfac`, with no schedule, to the error at which a tuned Adam ends on an autoencoder.

    python -m benchmarks.autoencoder

Adam's rate is the best of three for its steps. Compilation and evaluation are left out.
"""

import argparse

import jax
import optax

import jaxcurv
from examples import fashion_mnist
from examples.autoencoder import error, loss_fn
from examples.training import init_mlp, train

SIZES, BATCH_SIZE = (784, 200, 100, 20, 100, 200, 784), 512
STEPS, RATES = 1500, (1e-3, 2e-3, 4e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    fashion_mnist.add_data_argument(parser)
    folder = parser.parse_args().data
    x, test_x = (fashion_mnist.load(s, folder)[0].reshape(-1, 784) for s in ("train", "test"))
    start = init_mlp(jax.random.key(0), SIZES)

    def run(tx, every, target):
        """The least test error, and the steps and seconds until it is below `target`."""
        best = float("inf")
        for steps, seconds, params in train(tx, loss_fn, start, (x,), BATCH_SIZE, every):
            best = min(best, float(error(params, test_x)))
            if best <= target or steps >= STEPS:
                return best, steps, seconds

    target, _, adams = min(run(optax.adam(rate), 100, 0) for rate in RATES)
    best, steps, seconds = run(jaxcurv.kfac(loss_fn, (x[:BATCH_SIZE],)), 5, target)
    print(f"Adam: {target:.3f} after {STEPS} steps and {adams:.1f} s")
    print(
        f"kfac: {best:.3f} after {steps} steps and {seconds:.1f} s, {adams / seconds:.1f}× as soon"
    )


if __name__ == "__main__":
    main()
