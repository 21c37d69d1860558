"""Compiles a fully sharded transformer's step without running it, and reads off what it would take.

    python -m benchmarks.sharding

The model is that of examples/fully_sharded.py, on forced CPU devices. Memory is XLA's own count for
one device. Bytes sent are those of the compiled program's collectives by ring algorithms, counted
once for each turn of the loops around them. What stands in a branch runs only at a refresh.
"""

import argparse
import functools
import math
import re
from collections import Counter

import jax
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcurv
from examples import fully_sharded as model

# What one of `n` devices sends, for each byte of its result.
SENT = {
    "all-gather": lambda n: (n - 1) / n,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "collective-permute": lambda n: 1,
}


def bytes_sent(program: str, devices: int) -> Counter:
    """By one device, in "every step" and in the "branches" of a compiled program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) \(.*\{\n((?:.+\n)+?)\}", program, re.M))
    sent: Counter = Counter()

    def visit(name: str, times: int, when: str) -> None:
        for line in bodies[name].splitlines():
            if found := re.search(rf"= (.*) ({'|'.join(SENT)})(?:-start)?\(", line):
                for bits, shape in re.findall(r"(?:[a-z]+(\d+)|pred)\[([\d,]*)\]", found[1]):
                    size = int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))
                    sent[when] += times * size * SENT[found[2]](devices)
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:calls|body)=(%[\w.-]+)", line):
                visit(callee, times * int(trips[1] if trips else 1), when)
            for branches in re.findall(r"_computations?=(\{.*?\}|%[\w.-]+)", line):
                for callee in re.findall(r"%[\w.-]+", branches):
                    visit(callee, times, "branches")

    visit(re.search(r"^ENTRY (%[\w.-]+)", program, re.M)[1], 1, "every step")
    return sent


def compile_step(build, mesh, batch: int, context: int, **sizes):
    """The compiled step of `build(text)`, with the outlines of its parameters and its state."""

    def placed(tree, shardings):
        return jax.tree.map(lambda x, s: x.update(sharding=s), tree, shardings)

    params = jax.eval_shape(lambda: model.init(jax.random.key(0), **sizes))
    params = placed(params, model.shardings(mesh, params))
    text = jax.ShapeDtypeStruct((batch, context + 1), "int32", sharding=NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        tx = optax.with_extra_args_support(build(text))
        init = jax.jit(tx.init).lower(params)
        state = placed(init.out_info, init.compile().output_shardings)
        if not isinstance(state, jaxcurv.KfacState):
            # On automatic axes, the compiler leaves Adam's zeros whole unless it is told otherwise.
            state = optax.tree_map_params(tx, lambda _, like: like, state, params)
        step = jax.jit(functools.partial(model.step, tx), donate_argnums=(0, 1))
        return step.lower(params, state, text).compile(), params, state


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"width": 2048, "depth": 16, "vocabulary": 50304, "context": 1024, "batch": 32}
    for name, default in (defaults | {"devices": 8, "block-size": 512}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--axes", choices=["Explicit", "Auto"], default="Explicit")
    parser.add_argument("--only", choices=["Adam", "kfac", "blocked"])
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)
    mesh = jax.make_mesh((args.devices,), ("x",), (getattr(AxisType, args.axes),))
    builders = {
        "Adam": lambda text: optax.adam(1e-3),
        "kfac": lambda text: jaxcurv.kfac(model.loss_fn, (text,)),
        "blocked": lambda text: jaxcurv.kfac(model.loss_fn, (text,), block_size=args.block_size),
    }
    print(f"JAX {jax.__version__}, {vars(args)}; GB for each device")
    print("| optimizer | parameters | state | scratch | sent in every step | sent at a refresh |")
    for name in [args.only] if args.only else builders:
        step, *held = compile_step(builders[name], mesh, **{k: vars(args)[k] for k in defaults})
        sizes = [
            sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
            for leaves in map(jax.tree.leaves, held)
        ]
        sent = bytes_sent(step.as_text(), args.devices)
        sizes += step.memory_analysis().temp_size_in_bytes, sent["every step"], sent["branches"]
        print("|", " | ".join([name, *(f"{x / 1e9:.2f}" for x in sizes)]), "|", flush=True)


if __name__ == "__main__":
    main()
