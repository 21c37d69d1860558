"""Times `update_bn_stats` beside fvcore's and beside the bare forward passes.

    pip install torch==2.13.0 fvcore flax
    python benchmarks/precise_bn.py

All run one network with the same weights on the same batches, each library in its native layout,
in alternating rounds. A time is the fastest round's, for a whole call after the first: it includes
tracing and probing, and no compilation.
"""

import argparse
import itertools
import time

import flax.linen as nn
import jax
import numpy as np
import torch
from fvcore.nn.precise_bn import update_bn_stats as fvcore_update_bn_stats

from jaxcurv import batch_norm
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv.batch_norm.precise import _COMPILER_OPTIONS, update_bn_stats

# Each is a 3×3 convolution (inputs, outputs, stride), a batch norm and a ReLU.
BLOCKS = [(3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)]


def own_norm(i, stats, x):
    return batch_norm.apply(batch_norm.init(x.shape[-1])[0], stats, x)


def flax_norm(i, stats, x):
    params = {"scale": np.ones(x.shape[-1], "float32"), "bias": np.zeros(x.shape[-1], "float32")}
    variables = {"params": params, "batch_stats": stats}
    y, new = nn.BatchNorm(use_running_average=False).apply(variables, x, mutable="batch_stats")
    return y, new["batch_stats"]


def jax_contenders(norm, stats, filters, batches, num_iters):
    def network(filters, stats, x):
        new = []
        for i, (w, (_, _, stride)) in enumerate(zip(filters, BLOCKS, strict=True)):
            x = jax.lax.conv_general_dilated(
                x, w, (stride, stride), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x, layer_stats = norm(i, stats[i], x)
            x = jax.nn.relu(x)
            new.append(layer_stats)
        return new

    def precise():
        stream = itertools.cycle(batches)
        return update_bn_stats(
            lambda s, x: network(filters, s, x), stats, stream, num_iters, "population"
        )

    # Like `update_bn_stats`, the bare pass computes only what the statistics need, and it gets the
    # same convolutions and compiler options.
    compiled = jax.jit(channels_last(network), compiler_options=_COMPILER_OPTIONS)

    def bare():
        running = stats
        for x in itertools.islice(itertools.cycle(batches), num_iters):
            running = compiled(filters, running, x)
        return running

    return precise, bare


def fvcore_contender(filters, batches, num_iters, layout):
    model = torch.nn.Sequential()
    for w, (inputs, outputs, stride) in zip(filters, BLOCKS, strict=True):
        conv = torch.nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        conv.weight.data = torch.tensor(w.transpose(3, 2, 0, 1).copy())
        model.extend([conv, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU(inplace=True)])
    model = model.to(memory_format=layout)
    data = [torch.tensor(x).permute(0, 3, 1, 2).contiguous(memory_format=layout) for x in batches]

    def precise():
        fvcore_update_bn_stats(model, itertools.cycle(data), num_iters)
        return model[-2].running_var.numpy()

    return precise


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--num-iters", type=int, default=200)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    filters = [rng.standard_normal((3, 3, i, o), "float32") / (9 * i) ** 0.5 for i, o, _ in BLOCKS]
    batches = [rng.standard_normal((args.batch, 32, 32, 3), "float32") for _ in range(8)]
    own = [batch_norm.init(outputs)[1] for _, outputs, _ in BLOCKS]
    flax = [{"mean": stats.mean, "var": stats.var} for stats in own]
    runs = {}
    for name, norm, stats in ("jaxcurv", own_norm, own), ("Flax", flax_norm, flax):
        runs[f"{name} layer"], runs[f"{name} layer, bare"] = jax_contenders(
            norm, stats, *jax.device_put((filters, batches)), args.num_iters
        )
    for name, layout in ("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last):
        runs[f"fvcore, {name}"] = fvcore_contender(filters, batches, args.num_iters, layout)

    times, results = {name: [] for name in runs}, {}
    for _ in range(1 + args.rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            results[name] = jax.block_until_ready(run())
            times[name].append(time.perf_counter() - start)
    for var in results["jaxcurv layer"][-1].var, results["Flax layer"][-1]["var"]:
        np.testing.assert_allclose(var, results["fvcore, NCHW"], rtol=1e-3)

    best = {name: min(rounds[1:]) for name, rounds in times.items()}
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {vars(args)}")
    print(f"{'':22}{'first call':>11}{'seconds':>9}{'/ bare':>8}{'/ NCHW':>8}{'/ NHWC':>8}")
    for name, seconds in best.items():
        bare = f"{seconds / best[f'{name}, bare']:.2f}" if f"{name}, bare" in best else ""
        peers = "".join(f"{seconds / best[f'fvcore, {p}']:8.2f}" for p in ("NCHW", "NHWC"))
        print(f"{name:22}{times[name][0]:11.2f}{seconds:9.2f}{bare:>8}{peers}")


if __name__ == "__main__":
    main()
