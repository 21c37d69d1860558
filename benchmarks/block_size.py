"""What `block_size` costs in held-out loss, and what it saves of the optimizer's state.

    python -m benchmarks.block_size transformer
    python -m benchmarks.block_size finetune

The first is the race's transformer with its schedule, and the second examples/finetune.py. Every
run has `kfac`'s defaults otherwise.
"""

import argparse
import functools
import statistics

import jax

import jaxcurv
from benchmarks.race.tasks import text, training
from examples import finetune, gpt2


def transformer(seeds):
    task = text.transformer()

    def run(block_size):
        build = functools.partial(
            jaxcurv.kfac, task.loss_fn, task.example_args, block_size=block_size
        )
        losses = [training.final_loss(task, build, {}, task.steps, seed) for seed in range(seeds)]
        return build(), statistics.mean(losses)

    return jax.eval_shape(task.init, jax.random.key(0)), run


def fine_tuning(steps):
    base, tokenizer = gpt2.load(gpt2.MODEL)
    batches, test = finetune.load_data(tokenizer)
    start = gpt2.init_adapters(jax.random.key(0), base, finetune.ADAPTERS["attention"])

    def run(block_size):
        tx = jaxcurv.kfac(finetune.loss_fn, (base, batches[0]), block_size=block_size)
        *_, adapters = finetune.train(tx, start, base, batches[:steps])
        return tx, float(finetune.evaluate(adapters, base, test))

    return start, run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["transformer", "finetune"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[0, 32], help="0 for whole factors")
    parser.add_argument("--seeds", type=int, default=2, help="for the transformer")
    parser.add_argument("--steps", type=int, default=30, help="for fine-tuning")
    args = parser.parse_args()
    params, run = transformer(args.seeds) if args.task == "transformer" else fine_tuning(args.steps)

    def megabytes(tree):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e6

    print("| block_size | state, MB | × the parameters | held-out loss |")
    for size in args.sizes:
        tx, loss = run(size or None)
        state = megabytes(jax.eval_shape(tx.init, params))
        print(
            f"| {size or None} | {state:.1f} | {state / megabytes(params):.1f} | {loss:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
