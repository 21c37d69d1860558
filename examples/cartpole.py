"""Balances a pole on a cart (Barto and others, 1983) by the natural policy gradient."""

import argparse
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcurv
from examples.training import descend, init_mlp, mlp

EPISODES, HORIZON, DISCOUNT = 4, 200, 0.98
# The reward for a step that the pole survives, and for the one in which it falls.
REWARDS = {"positive": (1.0, 0.0), "negative": (0.0, -1.0)}


def push(state: jax.Array, right: jax.Array) -> jax.Array:
    """Position, velocity, angle and angular velocity, a fiftieth of a second later."""
    _, velocity, angle, spin = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    force = (jnp.where(right, 10.0, -10.0) + 0.05 * spin**2 * sin) / 1.1
    torque = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return state + 0.02 * jnp.array([velocity, force - 0.05 * torque * cos / 1.1, spin, torque])


def play(rewards: jax.Array, params: list, _: None, key: jax.Array) -> tuple[None, tuple]:
    """Plays a few episodes. It returns the arguments of the loss, with each step as an example."""

    def step(carry: tuple, draw: jax.Array) -> tuple[tuple, tuple]:
        state, alive = carry
        right = draw < jax.nn.sigmoid(mlp(params, state)[0])
        new = push(state, right)
        survives = alive & (abs(new[0]) < 2.4) & (abs(new[2]) < 0.21)
        reward = alive * jnp.where(survives, rewards[0], rewards[1])
        return (jnp.where(survives, new, 0), survives), (state, right, reward, alive)

    def episode(draws: jax.Array) -> tuple:
        start = 0.1 * draws[:4] - 0.05, jnp.array(True)
        states, actions, rewards, alive = jax.lax.scan(step, start, draws[4:])[1]
        returns = jax.lax.scan(lambda g, r: (r + DISCOUNT * g,) * 2, 0.0, rewards, reverse=True)[1]
        return states, actions, returns, alive

    played = jax.vmap(episode)(jax.random.uniform(key, (EPISODES, 4 + HORIZON)))
    return None, tuple(x.reshape(-1, *x.shape[2:]) for x in played)


def loss_fn(
    params: list, states: jax.Array, right: jax.Array, returns: jax.Array, alive: jax.Array
) -> jax.Array:
    logits = mlp(params, states)[:, 0]
    log_policy = jax.nn.log_sigmoid(jnp.where(right, logits, -logits))
    baseline = -returns.mean(where=alive)
    return jaxcurv.losses.score_function(log_policy, -returns, baseline).mean(where=alive)


def example_args() -> tuple:
    steps = EPISODES * HORIZON
    return np.zeros((steps, 4)), np.zeros(steps, bool), np.zeros(steps), np.ones(steps, bool)


def train(
    tx: optax.GradientTransformation, steps: int, key: jax.Array, rewards: tuple
) -> jax.Array:
    """The mean length of the episodes before each update."""
    keys = jax.random.split(key)
    params, sample = init_mlp(keys[0], (4, 16, 1)), functools.partial(play, rewards)

    def length(params: list, args: tuple) -> jax.Array:
        return args[-1].sum() / EPISODES

    return descend(tx, loss_fn, params, sample, None, keys[1], steps, length)[1]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--rewards", choices=REWARDS, default="negative", help="default: negative")
    args = parser.parse_args(argv)
    tx = jaxcurv.natural_gradient(loss_fn, example_args())
    run = jax.jit(lambda key: train(tx, args.steps, key, REWARDS[args.rewards]))
    for step, length in list(enumerate(run(jax.random.key(0)).tolist()))[::5]:
        print(
            f"after {step * EPISODES:3} episodes the pole stands {length:3.0f} of {HORIZON} steps"
        )


if __name__ == "__main__":
    main()
