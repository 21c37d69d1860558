"""Holds `kfac` to Adam on generated tasks: `python -m tests.optim.tasks [count] [first seed]`.

With `other` as a third argument, the losses are ones that are not recognised.
A task's data are traced, so one compilation serves all that have its `Shape`.
"""

import collections
import functools
import itertools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv

STEPS, EXAMPLES, INPUTS, OUTPUTS, RATES = 1000, 256, 8, 3, (1e-3, 1e-2, 1e-1)
# A run ends at its mean loss over this many batches.
LAST = 100
# Each is zero at best, of logits `z` and labels `y`.
LOSSES = {
    "squares": lambda z, y: optax.l2_loss(z, y).sum(1),
    "huber": lambda z, y: optax.huber_loss(z, y).sum(1),
    "softmax": lambda z, y: optax.softmax_cross_entropy(z, y),
    "sigmoid": lambda z, y: optax.sigmoid_binary_cross_entropy(z, y).sum(1),
    "poisson": lambda z, y: (jnp.exp(z) - y * z + jax.scipy.special.xlogy(y, y) - y).sum(1),
}


def negative_binomial(z, y, k=5.0):
    spread = (y + k) * (jnp.logaddexp(z, jnp.log(k)) - jnp.log(y + k))
    return (spread - y * z + jax.scipy.special.xlogy(y, y)).sum(1)


# Each with the loss whose labels it takes.
OTHERS = {
    "absolute": (lambda z, y: abs(z - y).sum(1), "huber"),
    "hinge": (lambda z, y: optax.hinge_loss(z, 2 * y - 1).sum(1), "sigmoid"),
    "negative binomial": (negative_binomial, "poisson"),
}
EACH = LOSSES | {name: each for name, (each, _) in OTHERS.items()}


class Shape(NamedTuple):
    losses: tuple[str, ...]
    hidden: object
    batch: int


MIXTURES = ("squares", "sigmoid"), ("softmax", "poisson")
_KINDS = [*zip(LOSSES), *MIXTURES], (None, jnp.tanh, jax.nn.relu), (1, 4, 32, EXAMPLES)
SHAPES = list(itertools.starmap(Shape, itertools.product(*_KINDS)))
OTHER_SHAPES = list(itertools.starmap(Shape, itertools.product(zip(OTHERS), *_KINDS[1:])))


def loss_fn(shape, params, x, ys, weights, decay):
    for w, b in params[:-1]:
        x = shape.hidden(x @ w + b)
    heads = jnp.split(x @ params[-1][0] + params[-1][1], len(shape.losses), 1)
    terms = zip(shape.losses, heads, ys, weights, strict=True)
    total = sum(weight * EACH[name](z, y).mean() for name, z, y, weight in terms)
    return total + decay * sum(jnp.sum(w**2) for w, _ in params)


def ideal(name, z, unit):
    """The outputs from which the labels are drawn."""
    if name == "poisson":
        return (z.clip(-3, 3) + np.log(unit)) / 2
    return 3 * z if name in ("softmax", "sigmoid") else unit * z


def labels(name, z, rng, unit):
    z = ideal(name, z, unit)
    if name == "softmax":
        return np.eye(OUTPUTS)[(z + rng.gumbel(size=z.shape)).argmax(-1)]
    if name == "sigmoid":
        return z + rng.logistic(size=z.shape) > 0
    if name == "poisson":
        return rng.poisson(np.exp(z))
    return z + 0.1 * unit * rng.normal(size=z.shape)


def draw(seed, shape=None):
    """The task's shape, its oddities, its arrays, and the least loss to expect at its end."""
    rng, shape = np.random.default_rng(seed), shape or SHAPES[seed % len(SHAPES)]
    odd = {
        x for x in ("units", "targets", "rare", "drift", "decay", "schedule") if rng.random() < 0.35
    }
    count = EXAMPLES if shape.batch == EXAMPLES else STEPS * shape.batch
    x = rng.normal(size=(count, INPUTS))
    if "rare" in odd:
        x[:, -1] = (rng.random(count) < 10 ** rng.uniform(-3, -1.5)) + rng.choice(
            [0, 1e-4, 1e-2]
        ) * x[:, -1]
    signal = np.tanh(x) if shape.hidden else x
    unit = 10 ** rng.uniform(-6, 6) if "targets" in odd else 1.0
    zs = [signal @ rng.normal(size=(INPUTS, OUTPUTS)) / 2 for _ in shape.losses]
    kinds = [OTHERS[name][1] if name in OTHERS else name for name in shape.losses]
    ys = [labels(kind, z, rng, unit) * 1.0 for kind, z in zip(kinds, zs, strict=True)]
    if "units" in odd:
        x *= 10 ** (rng.uniform(-3, 3) + rng.uniform(-3, 3, INPUTS) * rng.integers(2))
    x, *ys = (np.resize(z, (STEPS, shape.batch, z.shape[1])) for z in (x, *ys))
    if "drift" in odd:
        early = np.arange(STEPS)[:, None, None] < STEPS // 3
        real = kinds[0] in ("squares", "huber")
        ys[0] = np.where(early, 1e-3 * ys[0] if real else np.roll(ys[0], 1, 2), ys[0])
    sizes = INPUTS, *[16, 16] * bool(shape.hidden), OUTPUTS * len(ys)
    params = [(rng.normal(size=(m, n)) / m**0.5, np.zeros(n)) for m, n in itertools.pairwise(sizes)]
    params[-1] = (params[-1][0] * rng.integers(2), params[-1][1])
    weights = [1.0, *10 ** rng.uniform(-6, 1, len(ys) - 1)]
    decay = 10 ** rng.uniform(-5, -2) * ("decay" in odd)
    arrays = params, x, ys, weights, decay, "schedule" in odd
    least = 0.0  # A network can learn a whole set by heart.
    if shape.batch < EXAMPLES:
        for name, kind, z, y, weight in zip(shape.losses, kinds, zs, ys, weights, strict=True):
            outputs = np.float32(ideal(kind, z[-LAST * shape.batch :], unit))
            least += weight * float(EACH[name](outputs, y[-LAST:].reshape(-1, OUTPUTS)).mean())
    return shape, odd, jax.tree.map(np.float32, arrays), least


@functools.partial(jax.jit, static_argnums=(0, 1))
def losses(shape, optimizer, rate, params, x, ys, weights, decay, falls):
    """Each batch's, before its step."""
    loss = functools.partial(loss_fn, shape)
    example = x[0], [y[0] for y in ys], weights, decay

    def schedule(count):
        return 1 - falls * count / STEPS

    def train(tx):
        def step(carry, batch):
            args = *batch, weights, decay
            value, grads = jax.value_and_grad(loss)(carry[0], *args)
            updates, state = tx.update(grads, carry[1], carry[0], loss_args=args)
            return (optax.apply_updates(carry[0], updates), state), value

        return jax.lax.scan(step, (params, tx.init(params)), (x, ys))[1]

    if optimizer == "adam":
        return train(optax.with_extra_args_support(optax.adam(lambda n: rate * schedule(n))))
    return train(
        jaxcurv.kfac(loss, example, schedule=schedule if optimizer == "scheduled" else None)
    )


def check(seed, shape=None):
    """What `kfac` did wrong, beside the best of Adam's rates.

    A log rate of unscaled features has a loss that differs by powers of ten between batches. Where
    only that makes a loss high, since the starting weights have it too, the run "starts high".
    An excess over the least loss counts as a hundredth of Adam's loss or more, for its own noise.
    """
    shape, odd, arrays, least = draw(seed, shape)
    own = np.array(losses(shape, "scheduled" if "schedule" in odd else "plain", 0.0, *arrays))
    adams = np.array([losses(shape, "adam", rate, *arrays) for rate in (0.0, *RATES)])
    own, (start, *adams) = (np.nan_to_num(x, nan=np.inf, posinf=np.inf) for x in (own, adams))
    best = min(adams, key=lambda x: x[-LAST:].mean())
    high = own > 10 * max(own[0], best.max())
    blown = (high & (own > 2 * start)).any()
    end, adams_end = own[-LAST:].mean(), best[-LAST:].mean()
    return {
        "blows up": blown,
        "starts high": high.any() and not blown,
        "ends high": end > 2 * adams_end,
        "ends in excess": end - least > 2 * max(adams_end - least, adams_end / 100),
        "rises alone": own.max() > 10 * own[0] >= np.max(adams),
    }


def main(count=1000, start=0, shapes=SHAPES):
    totals = collections.Counter()
    for first in range(start, start + min(count, len(shapes))):
        for seed in range(first, start + count, len(shapes)):
            shape = shapes[seed % len(shapes)]
            if faults := [name for name, found in check(seed, shape).items() if found]:
                totals.update(faults)
                (names, hidden, batch), odd, *_ = draw(seed, shape)
                model = hidden.__name__ if hidden else "linear"
                print(seed, *faults, "+".join(names), model, batch, *sorted(odd), sep=", ")
        jax.clear_caches()
    print(f"of {count}: {dict(totals)}")
    return totals["blows up"] > 0 or totals["ends in excess"] > count / 50


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  # Its flags halve the time to compile.

    chosen = OTHER_SHAPES if sys.argv[3:] == ["other"] else SHAPES
    sys.exit(main(*map(int, sys.argv[1:3]), shapes=chosen))
