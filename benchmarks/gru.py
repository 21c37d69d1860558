"""Times the GRU beside `torch.nn.GRU`, Flax's `nn.RNN(GRUCell)` and the bare matrix products.

    pip install torch==2.13.0 flax
    python benchmarks/gru.py            # speed; PyTorch is left out if it is not installed
    python benchmarks/gru.py --scaling  # compile time, time and memory at ten times the length

All run one float32 layer with the same weights on batch-major inputs, and their results are checked
against each other. The backward pass gives the gradients of the weights, inputs and initial state.
Contenders alternate in rounds; a time is the fastest call's, and holds no compilation.
"""

import argparse
import functools
import importlib.util
import statistics
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcurv import gru

# Time, batch, input, hidden.
SHAPES = [(100, 32, 64, 128), (200, 64, 128, 256), (500, 8, 32, 64), (50, 64, 512, 512)]


def problem(steps, batch, inputs, hidden):
    """Parameters, inputs, an initial state and a cotangent of the outputs."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype="float32")
    shapes = (batch, steps, inputs), (1, batch, hidden), (batch, steps, hidden)
    return gru.init(jax.random.key(0), inputs, hidden), *jax.device_put([*map(normal, shapes)])


def compiled(apply, backward, params, xs, h0, cotangent):
    def both(params, xs, h0, cotangent):
        ys, pull = jax.vjp(apply, params, xs, h0)
        params_grad, *others = pull(cotangent)
        return ys, *others, params_grad

    args = (params, xs, h0, cotangent) if backward else (params, xs, h0)
    f = both if backward else lambda *args: (apply(*args),)
    return functools.partial(jax.jit(f).lower(*args).compile(), *args)


def ours(backward, *args, remat=False):
    return compiled(lambda *args: gru.apply(*args, remat=remat)[0], backward, *args)


def flax(backward, params, *args):
    w = {name: np.split(np.asarray(x), 3, -1) for name, x in params[0]["forward"].items()}
    cell = {}
    for i, gate in enumerate("rzn"):
        cell[f"i{gate}"] = {"kernel": w["w_ih"][i], "bias": w["b_ih"][i] + (i < 2) * w["b_hh"][i]}
        cell[f"h{gate}"] = {"kernel": w["w_hh"][i]}
    cell["hn"]["bias"] = w["b_hh"][2]
    rnn = nn.RNN(nn.GRUCell(len(w["w_hh"][0])))

    def apply(cell, xs, h0):
        return rnn.apply({"params": {"cell": cell}}, xs, initial_carry=h0[0])

    return compiled(apply, backward, jax.device_put(cell), *args)


def pytorch(backward, params, *args):
    import torch

    xs, h0, cotangent = (torch.tensor(np.asarray(x)) for x in args)
    model = torch.nn.GRU(xs.shape[2], h0.shape[2], batch_first=True)
    model.load_state_dict({name: torch.tensor(x) for name, x in gru.to_torch(params).items()})
    sources = [xs.requires_grad_(), h0.requires_grad_(), *model.parameters()]

    def run():
        with torch.set_grad_enabled(backward):
            ys = model(xs, h0)[0]
        return ys.detach(), *(torch.autograd.grad(ys, sources, cotangent) if backward else ())

    return run


def floor(backward, params, xs, h0, cotangent):
    """The products alone, their results discarded: the recurrent ones by step, the rest by ten."""

    def repeat(f, stack):
        return lax.scan(lambda _, x: (f(x), None), jax.tree.map(jnp.zeros_like, f(stack[0])), stack)

    def products(w_ih, w_hh, xs, hs, gates):
        x_blocks, h_blocks = (x.reshape(len(x) // 10, -1, x.shape[-1]) for x in (xs, hs))
        if not backward:
            return repeat(lambda x: x @ w_ih, x_blocks), repeat(lambda h: h @ w_hh, hs)
        return (
            repeat(lambda x: (x @ w_ih @ w_ih.T, x.T @ gates), x_blocks),
            repeat(lambda h: h @ w_hh @ w_hh.T, hs),
            repeat(lambda h: h.T @ gates, h_blocks),
        )

    w = params[0]["forward"]
    gates = jnp.ones((10 * len(xs), w["w_hh"].shape[1]))
    args = w["w_ih"], w["w_hh"], xs.swapaxes(0, 1), cotangent.swapaxes(0, 1), gates
    return functools.partial(jax.jit(products).lower(*args).compile(), *args)


def race(runs, rounds):
    """Each run's least time in milliseconds."""
    best = dict.fromkeys(runs, np.inf)
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.01)  # Lets the previous library's threads stop spinning.
            end = time.perf_counter() + 0.04
            while (start := time.perf_counter()) < end:
                jax.block_until_ready(run())
                best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def speed(rounds):
    peers = {"Flax": flax} | ({"PyTorch": pytorch} if importlib.util.find_spec("torch") else {})
    for backward in False, True:
        title, speedups = "with backward, ms" if backward else "forward, ms", []
        columns = "jaxcurv", *peers, "floor", "speed-up", "/ floor"
        print(f"{title:22}" + "".join(f"{name:>10}" for name in columns))
        for shape in SHAPES:
            args = problem(*shape)
            contenders = {"jaxcurv": ours, **peers, "floor": floor}
            runs = {name: make(backward, *args) for name, make in contenders.items()}
            expected = runs["jaxcurv"]()[:3]
            for name in peers:
                for a, b in zip(runs[name]()[:3], expected, strict=True):
                    assert np.abs(np.asarray(a) - np.asarray(b)).max() < 1e-4, name
            ms = race(runs, rounds)
            speedups.append(min(ms[name] for name in peers) / ms["jaxcurv"])
            row = *ms.values(), speedups[-1], ms["jaxcurv"] / ms["floor"]
            print(f"{shape!s:22}" + "".join(f"{x:10.2f}" for x in row), flush=True)
        print(f"Geometric mean of the speed-ups: {statistics.geometric_mean(speedups):.2f}")


def scaling(rounds):
    columns = "compile, s", "time, ms", "scratch, MB"
    print(f"{'with backward':24}{'remat':>6}" + "".join(f"{name:>13}" for name in columns))
    for steps, *others in SHAPES:
        for shape in (steps, *others), (10 * steps, *others):
            args = jax.block_until_ready(problem(*shape))
            for remat in False, True:
                start = time.perf_counter()
                run = ours(True, *args, remat=remat)
                seconds = time.perf_counter() - start
                scratch = run.func.memory_analysis().temp_size_in_bytes / 1e6
                row = seconds, race({"": run}, rounds)[""], scratch
                print(f"{shape!s:24}{remat!s:>6}" + "".join(f"{x:13.2f}" for x in row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scaling", action="store_true")
    options = parser.parse_args()
    print(f"JAX {jax.__version__}, {vars(options)}")
    (scaling if options.scaling else speed)(options.rounds)
