"""The GRU's cell and its stack of layers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._core import checks
from jaxcurv._core.sharding import typed_like
from jaxcurv._core.trees import PyTree, is_traced, promoting
from jaxcurv.gru import recurrence
from jaxcurv.gru.params import DIRECTIONS, Cell, Params, check_cell, check_params


@promoting
def cell(weights: Cell, x: ArrayLike, h: ArrayLike) -> Array:
    """Advances the state `h`, `(..., hidden)`, by one input `x`, `(..., input)`.

    `weights` is one layer and direction, such as `params[0]["forward"]`. With `x @ w_ih + b_ih`
    split into `xr, xz, xn`, and `h @ w_hh + b_hh` into `hr, hz, hn`:

        r = σ(xr + hr),  z = σ(xz + hz),  n = tanh(xn + r * hn),  h' = z * h + (1 - z) * n

    >>> from jaxcurv import gru
    >>> cell(gru.init(jax.random.key(0), 3, 5)[0]["forward"], jnp.ones(3), jnp.zeros(5)).shape
    (5,)
    """
    inputs, hidden = check_cell(weights)
    x, h = jnp.asarray(x), jnp.asarray(h)
    checks.shape("x", x, (*x.shape[:-1], inputs), "Pass (..., input).")
    checks.shape("h", h, (*x.shape[:-1], hidden), "Pass (..., hidden), with the leading axes of x.")
    dtype = _result_dtype(weights, x, h)
    return recurrence.step(*_widen((weights, x, h), dtype)).astype(dtype)


@promoting
def apply(
    params: Params,
    xs: ArrayLike,
    h0: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    *,
    remat: bool = False,
) -> tuple[Array, Array]:
    """Runs the GRU. Returns the last layer's outputs `ys` and every layer's final state `h`.

    The cell is that of Cho and others (2014), with the reset gate applied after the state's matrix
    product, as in PyTorch.

    Args:
      params: as `init` or `from_torch` returns them.
      xs: the inputs, `(batch, time, input)`. `ys` is `(batch, time, directions × hidden)`.
      h0: the initial state, `(layers × directions, batch, hidden)` like `h`; by default zeros.
      lengths: integers from 0 to `time`, `(batch,)`. Past its length a sequence outputs zeros and
        keeps its state, whatever its inputs hold. A length out of range raises; if it is traced,
        and so cannot, that sequence's state and outputs are NaN.
      remat: whether the backward pass recomputes the gates instead of storing four arrays the size
        of `ys` for each layer.

    The results have the common dtype of `params`, `xs` and `h0`. Half precision is computed in
    float32, so that rounding does not build up over time.

    >>> from jaxcurv import gru
    >>> params = gru.init(jax.random.key(0), 3, 5, num_layers=2, bidirectional=True)
    >>> ys, h = apply(params, jnp.ones((2, 7, 3)), lengths=[7, 4])
    >>> ys.shape, h.shape, bool(ys[1, 4:].any())
    ((2, 7, 10), (4, 2, 5), False)
    """
    if isinstance(remat, jax.core.Tracer):
        raise TypeError("remat is traced, but shapes the program. Make it a static argument.")
    return _layers(params, *_checked(params, xs, h0, lengths), bool(remat))


@promoting
def backward(
    params: Params,
    xs: ArrayLike,
    h0: ArrayLike | None,
    ys_cotangent: ArrayLike | None,
    h_cotangent: ArrayLike | None,
    lengths: ArrayLike | None = None,
    *,
    remat: bool = False,
) -> tuple[Params, Array, Array]:
    """Pulls cotangents of `apply`'s results back. Returns the gradients of `params`, `xs`, `h0`.

    This is `jax.vjp` of `apply`, forward pass included. `None` stands for zeros, in `h0` and in
    either cotangent. Each gradient has the shape and dtype of its argument.

    >>> from jaxcurv import gru
    >>> params, xs = gru.init(jax.random.key(0), 3, 5), jnp.ones((2, 7, 3))
    >>> params_grad, xs_grad, h0_grad = backward(params, xs, None, jnp.ones((2, 7, 5)), None)
    >>> params_grad[0]["forward"]["w_hh"].shape, xs_grad.shape, h0_grad.shape
    ((5, 15), (2, 7, 3), (1, 2, 5))
    """
    xs, h0, lengths = _checked(params, xs, h0, lengths)
    for name, x in ("xs", xs), ("h0", h0):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"{name} is {x.dtype}, which has no gradient. Cast it to a float.")
    (ys, h), pull = jax.vjp(functools.partial(apply, lengths=lengths, remat=remat), params, xs, h0)

    def cotangent(name: str, given: ArrayLike | None, result: Array) -> Array:
        if given is None:
            return jnp.zeros_like(result)
        given = jnp.asarray(given, result.dtype)
        checks.shape(f"{name}_cotangent", given, result.shape, f"Pass the shape of {name}.")
        return typed_like(given, result)

    return pull((cotangent("ys", ys_cotangent, ys), cotangent("h", h_cotangent, h)))


@jax.jit(static_argnums=4)
def _layers(
    params: Params, xs: Array, h0: Array, lengths: Array | None, remat: bool
) -> tuple[Array, Array]:
    dtype = _result_dtype(params, xs, h0)
    params, xs, h0 = _widen((params, xs, h0), dtype)
    live, padding = None, None
    if lengths is not None:
        lengths = lengths.astype(int)[:, None, None]
        live = jnp.arange(xs.shape[1])[None, :, None] < lengths
        padding = jnp.where((lengths < 0) | (lengths > xs.shape[1]), jnp.nan, 0).astype(xs.dtype)
        xs, h0 = jnp.where(live, xs, 0), h0 + padding.swapaxes(0, 1)
    finals: list[Array] = []
    for layer in params:
        outputs = []
        for direction in DIRECTIONS[: len(layer)]:
            h, states = _direction(layer, direction, xs, h0[len(finals)], live, remat)
            finals.append(h)
            outputs.append(states)
        xs = jnp.concatenate(outputs, -1)
    if live is not None and padding is not None:
        xs = jnp.where(live, xs, padding)
    return xs.astype(dtype), jnp.stack(finals).astype(dtype)


def _direction(
    layer: dict[str, Cell], direction: str, xs: Array, h: Array, live: Array | None, remat: bool
) -> tuple[Array, Array]:
    def ordered(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.flip(x, 1), tree) if direction == "reverse" else tree

    # A scan's carry must start out sharded as a step leaves it. Only this step's type is used.
    h += jnp.zeros_like(recurrence.step(layer[direction], xs.sum(1), h))
    h, states = recurrence.scan(remat, layer[direction], ordered(xs), h, ordered(live))
    return h, ordered(states)


def _checked(params: Params, xs: Any, h0: Any, lengths: Any) -> tuple[Array, Array, Array | None]:
    """The arguments as arrays, with zeros for a missing `h0`, once they prove to fit `params`."""
    inputs, hidden = check_params(params)
    xs = jnp.asarray(xs)
    remedy = f"Pass (batch, time, {inputs}), as params expect; for a single sequence, xs[None]."
    checks.shape("xs", xs, (None, None, inputs), remedy)
    batch, time, _ = xs.shape
    shape = len(params) * len(params[0]), batch, hidden
    if h0 is None:
        h0 = jnp.zeros_like(xs, _result_dtype(params, xs), shape)
    h0 = jnp.asarray(h0)
    checks.shape("h0", h0, shape, "Pass (layers × directions, batch, hidden).")
    if lengths is None:
        return xs, h0, None
    traced = is_traced(lengths)
    lengths = jnp.asarray(lengths) if traced or isinstance(lengths, Array) else np.asarray(lengths)
    checks.shape("lengths", lengths, (batch,), "Pass one length per sequence.")
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths is {lengths.dtype}. Pass integers; for a mask, mask.sum(1).")
    if not traced and getattr(lengths, "is_fully_addressable", True):
        values = np.asarray(lengths)
        if (wrong := values[(values < 0) | (values > time)]).size:
            raise ValueError(
                f"lengths holds {wrong[0]}, but xs has {time} time steps. Pass lengths from 0 to "
                f"{time}, with xs as (batch, time, input)."
            )
    return xs, h0, jnp.asarray(lengths)


def _result_dtype(params: PyTree, *arrays: Array) -> np.dtype:
    dtype = jnp.result_type(*jax.tree.leaves(params), *arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"The weights and inputs promote to {dtype}. Pass real floating point.")
    return dtype


def _widen(tree: PyTree, dtype: np.dtype) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.promote_types(dtype, jnp.float32)), tree)
