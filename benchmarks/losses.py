"""How many of the losses in other libraries' examples need no mark, and whether that does harm.

    python -m benchmarks.losses

Each entry is the formula of one kind of loss in the examples of Flax, Equinox, optax or JAX-PI, in
the operations that they use. Then a variational autoencoder trains plain and marked, and REINFORCE
with returns that `init` cannot see.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, nn

import jaxcurv
from examples.training import init_mlp, mlp

RNG = np.random.default_rng(0)
X, Y, LABELS = RNG.normal(size=(8, 5)), RNG.normal(size=(8, 4)), RNG.integers(4, size=8)
BITS, MASK, HOT = 1.0 * (Y > 0), np.arange(8) < 6, np.eye(4)[LABELS]


def smoothed(z):
    each = -jnp.sum(optax.smooth_labels(HOT, 0.1) * nn.log_softmax(z), axis=-1) - 0.35
    return jnp.sum(each * MASK) / MASK.sum()


def through_expm1(z):
    logs = nn.log_sigmoid(z)
    return -jnp.sum(BITS * logs + (1 - BITS) * jnp.log(-jnp.expm1(logs)), 1).mean()


def by_cases(z):
    size = jnp.where(z >= 0, z, -z)
    each = jnp.where(z >= 0, z, 0) - z * BITS + jnp.log(1 + jnp.exp(-size))
    return jnp.sum(jnp.where(MASK[:, None], each, 0)) / MASK.sum()


def divergence(mean, log_variance):
    return -0.5 * jnp.sum(1 + log_variance - jnp.square(mean) - jnp.exp(log_variance), 1).mean()


def clipped_policy(z):
    ratio = jnp.exp(nn.log_softmax(z)[jnp.arange(8), LABELS] + 1)
    return -jnp.minimum(ratio * Y[:, 0], lax.clamp(0.9, ratio, 1.1) * Y[:, 0]).mean()


def causal(z):
    chunks = jnp.mean(z.reshape(4, -1) ** 2, axis=1)
    return jnp.mean(chunks * lax.stop_gradient(jnp.exp(-np.tri(4, k=-1) @ chunks)))


def mapped(f):
    return lambda z: jax.vmap(f)(z, Y).mean()


EXAMPLES = {
    "Flax": {
        "squared error": lambda z: jnp.mean((Y - z) ** 2),
        "a value function": lambda z: jnp.mean(jnp.square(Y[:, 0] - z[:, 0]), axis=0),
        "integer labels": lambda z: optax.softmax_cross_entropy_with_integer_labels(
            z, LABELS
        ).mean(),
        "one-hot labels": lambda z: jnp.mean(optax.softmax_cross_entropy(z, HOT)),
        "smoothed and masked labels": smoothed,
        "binary, through expm1": through_expm1,
        "binary, by cases and masked": by_cases,
        "a normal's divergence": lambda z: divergence(z[:, :2], z[:, 2:]),
        "absolute error": lambda z: jnp.mean(jnp.abs(Y - z)),
        "a clipped policy ratio": clipped_policy,
    },
    "Equinox": {
        "weighted score matching": mapped(lambda z, y: y[0] ** 2 * jnp.mean((z + y / 2) ** 2)),
        "binary, of probabilities": lambda z: (
            -jnp.mean(BITS * jnp.log(p := nn.sigmoid(z)) + (1 - BITS) * jnp.log(1 - p))
        ),
        "picked log-probabilities": lambda z: (
            -jnp.mean(jnp.take_along_axis(jax.vmap(nn.log_softmax)(z), LABELS[:, None], axis=1))
        ),
        "a discriminator": lambda z: optax.sigmoid_binary_cross_entropy(z, BITS).mean(),
    },
    "optax": {
        "a sum of squares": lambda z: jnp.sum((Y - z) ** 2),
        "mapped squared errors": mapped(lambda z, y: jnp.inner(y - z, y - z) / 2),
        "Rosenbrock's function": lambda z: jnp.sum(
            100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2
        ),
        "a sum of magnitudes": lambda z: jnp.sum(jnp.abs(z)),
    },
    "JAX-PI": {
        "weighted residuals": lambda z: jnp.mean(z[:, 0] ** 2) + 9 * jnp.mean((z - Y) ** 2),
        "causal weights": causal,
    },
}


def is_recognised(head):
    def loss_fn(w, x):
        return head(x @ w)

    try:
        table = jaxcurv.describe(loss_fn, RNG.normal(size=(5, 4)), X, verify=True)
    except ValueError:
        return False
    return all(row["kind"] == "recognised" for row in table.terms)


def train(build, loss_fn, params, draw, steps, example):
    tx = build(loss_fn, example)

    def step(carry, key):
        (params, state), args = carry, draw(carry[0], key)
        loss, grads = jax.value_and_grad(loss_fn)(params, *args)
        updates, state = tx.update(grads, state, params, loss_args=args)
        return (optax.apply_updates(params, updates), state), loss

    keys = jax.random.split(jax.random.key(1), steps)
    (params, _), losses = lax.scan(step, (params, tx.init(params)), keys)
    return params, losses


def autoencoder(entropy, seed):
    """The final negative ELBO, on scikit-learn's digits."""
    from sklearn.datasets import load_digits

    images, keys = jnp.float32(load_digits().data / 16), jax.random.split(jax.random.key(seed))

    def loss_fn(p, x, noise):
        mean, log_variance = jnp.split(mlp(p[0], x), 2, 1)
        logits = mlp(p[1], mean + jnp.exp(log_variance / 2) * noise)
        return entropy(logits, x).sum(1).mean() + divergence(mean, log_variance)

    def draw(_, key):
        return jax.random.choice(key, images, (128,)), jax.random.normal(key, (128, 8))

    params = init_mlp(keys[0], (64, 64, 16)), init_mlp(keys[1], (8, 64, 64))
    return train(jaxcurv.kfac, loss_fn, params, draw, 600, draw(0, keys[0]))[1][-100:].mean()


def bandit(build, seed):
    """The share of the best action, of four, that a policy of a context ends with."""
    best = lambda x: jnp.argmax(x[:, :4], 1)  # noqa: E731

    def loss_fn(p, x, actions, returns):
        return -jnp.mean(nn.log_softmax(mlp(p, x))[jnp.arange(len(x)), actions] * returns)

    def draw(p, key):
        x = jax.random.normal(key, (128, 6))
        actions = jax.random.categorical(jax.random.fold_in(key, 1), mlp(p, x))
        rewards = 1.0 * (actions == best(x))
        return x, actions, rewards - rewards.mean()

    params, key = init_mlp(jax.random.key(seed), (6, 32, 4)), jax.random.key(9)
    example = jax.tree.map(jnp.zeros_like, draw(params, key))
    params, x = train(build, loss_fn, params, draw, 300, example)[0], draw(params, key)[0]
    return nn.softmax(mlp(params, x))[jnp.arange(len(x)), best(x)].mean()


def main():
    for library, heads in EXAMPLES.items():
        missed = [name for name, head in heads.items() if not is_recognised(head)]
        print(f"{library}: {len(heads) - len(missed)} of {len(heads)}; not {missed}")
    for name, library in ("plain", optax), ("marked", jaxcurv.losses):
        found = [autoencoder(library.sigmoid_binary_cross_entropy, seed) for seed in range(3)]
        print(f"autoencoder, {name}:", np.round(found, 3))
    for build in jaxcurv.kfac, jaxcurv.natural_gradient:
        print(f"REINFORCE, {build.__name__}:", np.round([bandit(build, i) for i in range(3)], 2))


if __name__ == "__main__":
    main()
