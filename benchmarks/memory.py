"""The memory of `kfac` beside Adam's, read off compiled programs and shapes. No step is run.

    python -m benchmarks.memory

Scratch is XLA's count of a step's temporary buffers. The adapters are those of
examples/finetune.py, which downloads distilgpt2, and the sharded models are that of
examples/fully_sharded.py and the race's transformer, on four forced CPU devices.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import jaxcurv
from benchmarks.compile_time import training, transformer
from examples import finetune, fully_sharded, gpt2

# The shapes of the filter and of the images. The last is the first depthwise layer of ConvNeXt-T.
CONVOLUTIONS = {
    "5×5, 32 channels": ((5, 5, 32, 32), (128, 32, 32, 32)),
    "5×5, 3 to 32 channels": ((5, 5, 3, 32), (128, 32, 32, 3)),
    "depthwise 7×7, 96 channels": ((7, 7, 1, 96), (64, 56, 56, 96)),
}


def megabytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e6


def convolution_loss(w, x):
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    groups = x.shape[-1] // w.shape[2]
    y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups, **layout)
    return jaxcurv.losses.l2_loss(y).mean()


def scratch():
    print("| convolution | Adam's scratch, MB | kfac's | ratio |")
    for name, shapes in CONVOLUTIONS.items():
        w, x = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
        sizes = []
        for tx in optax.adam(1e-3), jaxcurv.kfac(convolution_loss, (x,)):
            step, *args = training(tx, convolution_loss, w, (x,))
            sizes.append(jax.jit(step).lower(*args).compile().memory_analysis().temp_size_in_bytes)
        adam, kfac = (size / 1e6 for size in sizes)
        print(f"| {name} | {adam:.0f} | {kfac:.0f} | {kfac / adam:.1f} |", flush=True)


def adapters():
    base, _ = gpt2.load(gpt2.MODEL)
    params = gpt2.init_adapters(jax.random.key(0), base, finetune.ADAPTERS["attention"])
    args = base, jnp.zeros((finetune.BATCH_SIZE, finetune.LENGTH + 1), int)
    optimizers = {"Adam": optax.adam(1e-3)} | {
        f"kfac, block_size={size}": jaxcurv.kfac(finetune.loss_fn, args, block_size=size)
        for size in (None, 128, 32)
    }
    print(f"| optimizer | state, MB | × the adapters' {megabytes(params):.2f} MB |")
    for name, tx in optimizers.items():
        size = megabytes(jax.eval_shape(tx.init, params))
        print(f"| {name} | {size:.1f} | {size / megabytes(params):.1f} |", flush=True)


def shards():
    def report(name, kind, loss_fn, params, args):
        with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))):
            params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), params)
            params = jax.device_put(params, fully_sharded.shardings(mesh, params))
            optimizers = optax.adam(1e-3), jaxcurv.kfac(loss_fn, jax.device_put(args, jax.P("x")))
            adam, kfac = (fully_sharded.share_of_one_device(tx.init(params)) for tx in optimizers)
        print(f"| {name} | {kind.name} | {adam:.1%} | {kfac:.1%} |", flush=True)

    print("| transformer | axes | one device's share of Adam's state | of kfac's |")
    params = jax.eval_shape(fully_sharded.init, jax.random.key(0))
    for kind in AxisType.Explicit, AxisType.Auto:
        report("4, no biases", kind, fully_sharded.loss_fn, params, (jnp.zeros((4, 9), int),))
    for depth, form in (4, "scanned"), (4, "unrolled"), (2, "unrolled"):
        report(f"{depth}, {form}", AxisType.Auto, *transformer(depth, form == "scanned"))


if __name__ == "__main__":
    parts = {f.__name__: f for f in (scratch, adapters, shards)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    jax.config.update("jax_num_cpu_devices", 4)
    for name in [only] if only else parts:
        parts[name]()
