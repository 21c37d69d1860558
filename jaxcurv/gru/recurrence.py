"""One layer and direction of the GRU, with a derivative rule whose transpose is fast.

Plain autodiff adds to every weight's gradient in every step, and saves about ten arrays per step.
Here the tangent is written out, so that JAX transposes it into a loop that holds one matrix product
per step. The other products are made once per chunk of time, while its rows are in the cache.
The rule is ordinary JAX, so it batches and differentiates again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import compat
from jaxcurv._core.trees import PyTree
from jaxcurv.gru.params import Cell

# Rows (time steps × batch) in a chunk: enough to amortise the sums of weight gradients.
_CHUNK_ROWS = 512
# What stands for a symbolic batch size.
_USUAL_BATCH = 64
# The most steps that share one input product when no derivative is taken.
_UNROLL = 5

# Inside a scan, XLA cannot merge the recomputation with the first pass anyway.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def _recomputed_tangent(f: Callable) -> Callable:
    return _recomputed(f) if compat.transposes_remat() else f


class _Gates(NamedTuple):
    reset: Array
    update: Array
    candidate: Array
    recurrent: Array  # The state's share of the candidate, before the reset gate.


def _sigmoid(x: Array) -> Array:
    # XLA's tanh is cheaper on a CPU than its exponential and division.
    return 0.5 * jnp.tanh(0.5 * x) + 0.5


def _project(weights: Cell, x: Array) -> Array:
    return _plus(x @ weights["w_ih"], weights["b_ih"])


def _gates(weights: Cell, projected: Array, h: Array, live: Array | None) -> _Gates:
    xr, xz, xn = jnp.split(projected, 3, -1)
    hr, hz, hn = jnp.split(_plus(h @ weights["w_hh"], weights["b_hh"]), 3, -1)
    r, z = _sigmoid(xr + hr), _sigmoid(xz + hz)
    # An update gate of exactly 1 keeps the state and lets no derivative into the step.
    return _Gates(r, z if live is None else jnp.where(live, z, 1), jnp.tanh(xn + r * hn), hn)


def _plus(rows: Array, bias: Array) -> Array:
    return rows + lax.broadcast_to_rank(bias, rows.ndim)


def _mix(gates: _Gates, h: Array) -> Array:
    return gates.update * h + (1 - gates.update) * gates.candidate


def step(weights: Cell, x: Array, h: Array, live: Array | None = None) -> Array:
    """The next state; `h` itself where `live` is false."""
    return _mix(_gates(weights, _project(weights, x), h, live), h)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def scan(
    remat: bool, weights: Cell, xs: Array, h0: Array, live: Array | None
) -> tuple[Array, Array]:
    """The last state and all the states, for batch-major `xs` and a `(batch, time, 1)` mask."""

    def advance(h: Array, inputs: tuple) -> tuple[Array, Array]:
        h = step(weights, inputs[0], h, inputs[1])
        return h, h

    # The Fisher estimator differentiates this body to find the weights' rows, and is fastest on the
    # textbook's loop. Everyone else needs only its value. The compiler drops the loop not needed.
    h, states = lax.scan(_recomputed(advance) if remat else advance, h0, _swap((xs, live)))
    if any(isinstance(n, int) and n == 0 for n in xs.shape):
        return h, _swap(states)
    values = _infer(*lax.stop_gradient((weights, xs, h0)), live)
    return _with_derivative_of((h, _swap(states)), values)


@jax.custom_jvp
def _with_derivative_of(twin: PyTree, value: PyTree) -> PyTree:
    # The estimator finds the axis of examples in `twin` through this selection, which is free.
    return jax.tree.map(functools.partial(lax.select, True), value, twin)


_with_derivative_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _infer(weights: Cell, xs: Array, h0: Array, live: Array | None) -> tuple[Array, Array]:
    """The value of `scan`, by a loop that is fast to run but would be slow to differentiate."""
    time = xs.shape[1]
    # A symbolic length, as `jax.export` allows, has no known divisor.
    length = max(n for n in range(1, _UNROLL + 1) if time % n == 0) if isinstance(time, int) else 1

    # Reading and writing in place spares the copies that make the arrays time-major and back.
    def write(carry: tuple, inputs: tuple) -> tuple[tuple, None]:
        (t, h, states), (projected, live) = carry, inputs
        h = _mix(_gates(weights, projected, h, live), h)
        return (t + 1, h, lax.dynamic_update_index_in_dim(states, h, t, 1)), None

    def read(carry: tuple, _: Array) -> tuple[tuple, None]:
        x, mask = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, carry[0], length, 1), (xs, live)
        )
        return lax.scan(write, carry, _swap((_project(weights, x), mask)), unroll=True)

    states = lax.broadcast_in_dim(jnp.zeros_like(h0), (h0.shape[0], time, h0.shape[1]), (0, 2))
    return lax.scan(read, (jnp.uint32(0), h0, states), jnp.arange(time // length))[0][1:]


def _swap(tree: PyTree) -> PyTree:
    """Exchanges batch and time."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


@scan.defjvp
def _scan_jvp(remat: bool, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (weights, xs, h0, live), (d_weights, d_xs, d_h0, _) = primals, tangents
    xs, d_xs, live = _swap((xs, d_xs, live))
    time, batch, _ = xs.shape
    length = _chunk_length(time, batch)
    if length > 1 and (extra := -time % length):
        live = jnp.ones((time, 1, 1), bool) if live is None else live
        padding = (0, extra), (0, 0), (0, 0)
        xs, d_xs, live = (jnp.pad(x, padding) for x in (xs, d_xs, live))

    def advance(h: Array, inputs: tuple) -> tuple[Array, tuple]:
        gates = _gates(weights, _project(weights, inputs[0]), h, inputs[1])
        return _mix(gates, h), (h, None if remat else gates)

    h, (hs, gates) = lax.scan(advance, h0, (xs, live))
    chunks = jax.tree.map(
        lambda x: x.reshape(x.shape[0] // length, length, *x.shape[1:]), (xs, d_xs, live, hs, gates)
    )
    states = jnp.concatenate([hs[1:], h[None]])
    # Without recomputation, the transpose would stack every product of gates over all of time.
    chunk = _recomputed_tangent(functools.partial(_chunk_tangent, weights, d_weights))
    d_h, d_states = lax.scan(chunk, d_h0, chunks)
    return (h, _swap(states[:time])), (d_h, _swap(d_states.reshape(hs.shape)[:time]))


def _chunk_length(time: int, batch: int) -> int:
    """The number of steps, between half a full chunk and a full one, that needs least padding."""
    if not isinstance(time, int):
        return 1
    rows = max(batch, 1) if isinstance(batch, int) else _USUAL_BATCH
    most = max(1, min(time, _CHUNK_ROWS // rows))
    return min(range(most, most // 2, -1), key=lambda length: -time % length)


def _chunk_tangent(weights: Cell, d_weights: Cell, d_h: Array, chunk: tuple) -> tuple[Array, Array]:
    """Carries the state's tangent through one chunk."""
    xs, d_xs, live, hs, gates = chunk
    if gates is None:  # With the states known, the steps no longer wait for each other.
        gates = _gates(weights, _project(weights, xs), hs, live)
    from_xs = _plus(d_xs @ weights["w_ih"] + _product(xs, d_weights["w_ih"]), d_weights["b_ih"])
    from_hs = _plus(_product(hs, d_weights["w_hh"]), d_weights["b_hh"])

    def advance(d_h: Array, inputs: tuple) -> tuple[Array, Array]:
        (r, z, n, hn), h, from_x, from_h = inputs
        d_xr, d_xz, d_xn = jnp.split(from_x, 3, -1)
        d_hr, d_hz, d_hn = jnp.split(from_h + d_h @ weights["w_hh"], 3, -1)
        d_n = (1 - n * n) * (d_xn + r * (d_hn + hn * (1 - r) * (d_xr + d_hr)))
        d_h = z * d_h + (1 - z) * (d_n + z * (h - n) * (d_xz + d_hz))
        return d_h, d_h

    return lax.scan(_recomputed_tangent(advance), d_h, (gates, hs, from_xs, from_hs))


def _product(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix` for a chunk, in the form that transposes to the fastest weight gradient."""
    # To contract time and batch as two axes, XLA first transposes the cotangents in memory.
    # Merging the axes spares that, but would gather a batch that is sharded.
    if jax.device_count() > 1 or not jax.typeof(rows).sharding.mesh.empty:
        return rows @ matrix
    return (lax.collapse(rows, 0, 2) @ matrix).reshape(*rows.shape[:2], matrix.shape[1])
