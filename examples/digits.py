"""Trains a classifier of scikit-learn's digits with K-FAC and with Adam, and plots both runs."""

import argparse
import itertools
import pathlib
from collections.abc import Sequence

import jax
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import jaxcurv
from examples.training import init_mlp, mlp, train

BATCH_SIZE, EVERY = 256, 5


def loss_fn(params, x, y):
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(mlp(params, x), y).mean()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    parser.add_argument(
        "--plot", type=pathlib.Path, default="demo.png", help="default: %(default)s"
    )
    args = parser.parse_args(argv)
    if args.steps < EVERY:
        parser.error(f"--steps must be at least {EVERY}")

    images, labels = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(images.astype("float32") / 16, labels, random_state=0)
    params = init_mlp(jax.random.key(0), (64, 64, 64, 64, 10))
    optimizers = {
        "K-FAC": jaxcurv.kfac(loss_fn, example_args=(x, y)),
        "Adam": optax.adam(3e-3),
    }

    @jax.jit
    def evaluate(params):
        return loss_fn(params, x, y), (mlp(params, test_x).argmax(-1) == test_y).mean()

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    lines = [f"{'':8}{'training loss':>14}{'held-out accuracy':>19}{'seconds':>9}"]
    for name, tx in optimizers.items():
        count = args.steps // EVERY
        run = itertools.islice(train(tx, loss_fn, params, (x, y), BATCH_SIZE, EVERY), count)
        bar = tqdm(run, f"{name:5}", count, unit_scale=EVERY, unit="step")
        points = [(record.seconds, *map(float, evaluate(record.params))) for record in bar]
        seconds, losses, accuracies = zip(*points, strict=True)
        left.semilogy(seconds, losses, label=name)
        right.plot(seconds, [100 * accuracy for accuracy in accuracies], label=name)
        lines.append(f"{name:8}{losses[-1]:14.2e}{accuracies[-1]:19.1%}{seconds[-1]:9.2f}")

    left.set(xlabel="training time (seconds)", ylabel="training loss (nats per image)")
    right.set(xlabel="training time (seconds)", ylabel="held-out accuracy (%)", ylim=(85, 100))
    left.legend()
    figure.suptitle(f"Digits: {count * EVERY} steps of each optimizer, compilation apart")
    figure.savefig(args.plot, dpi=130)
    print("\n".join(lines), f"Saved {args.plot}", sep="\n")


if __name__ == "__main__":
    main()
