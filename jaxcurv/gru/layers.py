"""The GRU's cell and its stack of layers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv.gru.params import DIRECTIONS, Cell, Params, check_params


def cell(weights: Cell, x: Array, h: Array) -> Array:
    """Advances the state `h` by one input `x`."""
    xr, xz, xn = jnp.split(x @ weights["w_ih"] + weights["b_ih"], 3, -1)
    hr, hz, hn = jnp.split(h @ weights["w_hh"] + weights["b_hh"], 3, -1)
    n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
    return n + jax.nn.sigmoid(xz + hz) * (h - n)


def apply(
    params: Params, xs: Array, h0: Array | None = None, lengths: Array | None = None
) -> tuple[Array, Array]:
    """Runs the GRU over `xs`, of shape `(batch, time, input)`."""
    _, hidden = check_params(params)
    batch, time, _ = xs.shape
    xs = jnp.swapaxes(xs, 0, 1)
    if h0 is None:
        h0 = jnp.zeros_like(xs, shape=(len(params) * len(params[0]), batch, hidden))
    lengths = jnp.full(batch, time) if lengths is None else lengths
    live = (jnp.arange(time)[:, None] < lengths)[..., None]
    finals: list[Array] = []
    for layer in params:
        outputs = []
        for d in DIRECTIONS[: len(layer)]:

            def step(h: Array, inputs: tuple, weights: Cell = layer[d]) -> tuple:
                x, live = inputs
                new = cell(weights, jnp.where(live, x, 0), h)
                return jnp.where(live, new, h), jnp.where(live, new, 0)

            h, ys = lax.scan(step, h0[len(finals)], (xs, live), reverse=d == "reverse")
            finals.append(h)
            outputs.append(ys)
        xs = jnp.concatenate(outputs, -1)
    return jnp.swapaxes(xs, 0, 1), jnp.stack(finals)


def backward(
    params: Params,
    xs: Array,
    h0: Array | None,
    ys_cotangent: Array,
    h_cotangent: Array,
    lengths: Array | None = None,
) -> tuple[Params, Array, Array]:
    """Pulls cotangents of `apply`'s results back to `params`, `xs` and `h0`."""
    _, pull = jax.vjp(lambda *args: apply(*args, lengths), params, xs, h0)
    return pull((ys_cotangent, h_cotangent))
