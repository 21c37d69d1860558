"""Wave functions and a policy: what each optimizer reaches in equal steps, on equal samples.

    python -m benchmarks.natural.sampled ising helium cartpole
    pip install netket && JAX_ENABLE_X64=1 python -m benchmarks.natural.sampled ising --netket

AdamW is tuned on the seeds that it is scored on, except for helium. NetKet is tuned on the first.
"""

import argparse
import functools
import statistics
import time

import jax
import numpy as np
import optax

import jaxcurv
from benchmarks.natural.search import describe, tune
from examples import cartpole, helium, ising
from examples.training import warm_cosine

STEPS = {"ising": 300, "helium": 200, "cartpole": 75}
RATES = (0.003, 0.01, 0.03, 0.1, 0.3)


def optimizers(example, steps):
    """Each optimizer as a function of its settings, and their grids."""

    def adamw(rate, b2, decay):
        return optax.adamw(lambda n: rate * (1 - decay + decay * warm_cosine(n / steps)), b2=b2)

    problem = example.loss_fn, example.example_args()
    return {
        "natural_gradient": (lambda: jaxcurv.natural_gradient(*problem), {}),
        "kfac": (lambda: jaxcurv.kfac(*problem, schedule=lambda n: 1 - n / steps), {}),
        "adamw": (adamw, {"decay": (0.0, 1.0), "rate": RATES, "b2": (0.9, 0.99, 0.999)}),
    }


def timed(f, *args, **kwargs):
    start = time.perf_counter()
    return jax.block_until_ready(f(*args, **kwargs)), time.perf_counter() - start


def trainer(example, build, steps):
    """A compiled function from a seed, the example's arguments and settings to its result."""

    @jax.jit
    def train(seed, *args, **settings):
        return example.train(build(**settings), steps, jax.random.key(seed), *args)

    return functools.cache(functools.partial(timed, train))


@functools.cache
def netket_sr(seed, rate, shift, momentum):
    """NetKet's stochastic reconfiguration of the same machine, from the same weights."""
    import netket as nk

    space = nk.hilbert.Spin(1 / 2, ising.SPINS)
    energy = nk.operator.IsingJax(space, nk.graph.Chain(ising.SPINS), h=ising.FIELD, J=-1.0)
    machine = nk.models.RBM(alpha=ising.HIDDEN // ising.SPINS, use_visible_bias=False)
    sampler = nk.sampler.MetropolisLocal(space, n_chains=ising.WALKERS)
    state = nk.vqs.MCState(
        sampler, machine, n_samples=ising.WALKERS, n_discard_per_chain=0, sampler_seed=seed
    )
    start = ising.init(jax.random.split(jax.random.key(seed), 3)[1])
    state.parameters = {"Dense": {"kernel": start["w"], "bias": start["b"]}}
    driver = nk.driver.VMC_SR(
        energy, optax.sgd(rate), diag_shift=shift, momentum=momentum, variational_state=state
    )
    # Two steps compile what is new in this driver, and are not timed.
    driver.run(2, show_progress=False)

    def train():
        driver.run(STEPS["ising"] - 2, show_progress=False)
        return {"w": state.parameters["Dense"]["kernel"], "b": state.parameters["Dense"]["bias"]}

    return timed(train)


def race_ising(name, train, grids):
    def cost(**settings):
        # AdamW's best rate on one seed diverges on others.
        seeds = range(3 if name == "adamw" else 1)
        return max(ising.relative_error(train(seed, **settings)[0]) for seed in seeds)

    settings = tune(cost, **grids)
    results, seconds = zip(*(train(seed, **settings) for seed in range(3)), strict=True)
    low, middle, high = sorted(map(ising.relative_error, results))
    print(
        f"ising {name:17} relative error {middle:.1e} ({low:.1e} to {high:.1e}) "
        f"{statistics.median(seconds):.2f} s  {describe(settings)}"
    )


energy = jax.jit(helium.energy, static_argnums=2)


def race_helium(name, train, grids):
    def rough(**settings):
        # The error bar is the less noisy guide to a wave function's quality.
        return float(energy(train(0, **settings)[0], jax.random.key(1), 20)[1])

    settings = tune(rough, **grids)
    params, seconds = train(1, **settings)
    mean, error = energy(params, jax.random.key(2), 400)
    print(
        f"helium {name:17} {mean:.5f} ± {error:.5f} hartree {seconds:.2f} s  {describe(settings)}"
    )


def race_cartpole(name, train, grids):
    for sign, rewards in cartpole.REWARDS.items():

        def lengths(rewards=rewards, **settings):
            return np.array([train(seed, rewards, **settings)[0] for seed in range(15)])

        def episodes(**settings):
            """The median count until three batches in a row last 190 steps on average."""
            means = np.lib.stride_tricks.sliding_window_view(lengths(**settings), 3, 1).mean(2)
            first = np.where((means >= 190).any(1), (means >= 190).argmax(1) + 3, np.inf)
            return float(np.median(first)) * cartpole.EPISODES

        settings = tune(episodes, **grids)
        print(
            f"cartpole {name:17} {sign} rewards: {episodes(**settings):.0f} episodes; at the end "
            f"{lengths(**settings)[:, -10:].mean():.0f} steps  {describe(settings)}"
        )


RACES = {
    "ising": (ising, race_ising),
    "helium": (helium, race_helium),
    "cartpole": (cartpole, race_cartpole),
}


def main():
    names = ("natural_gradient", "kfac", "adamw")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="+", choices=RACES)
    parser.add_argument("--optimizers", nargs="*", choices=names, default=names)
    parser.add_argument("--netket", action="store_true", help="add NetKet on the Ising ring")
    args = parser.parse_args()
    for problem in args.problems:
        (example, race), steps = RACES[problem], STEPS[problem]
        for name in args.optimizers:
            build, grids = optimizers(example, steps)[name]
            race(name, trainer(example, build, steps), grids)
    if args.netket:
        grids = {"rate": (0.02, 0.05, 0.1), "shift": (1e-4, 1e-3, 1e-2), "momentum": (0.9, None)}
        race_ising("NetKet", netket_sr, grids)


if __name__ == "__main__":
    main()
