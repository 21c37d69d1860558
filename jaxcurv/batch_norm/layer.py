"""The layer, and its running statistics."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxcurv._core.replicas import AxisName, check_bound, pmean, replica_count
from jaxcurv._core.trees import matching_leaves, promoting


class Stats(NamedTuple):
    """A layer's running statistics.

    Attributes:
      mean: the running mean, `(features,)`.
      var: the running unbiased variance, `(features,)`.
      rows: how many values each feature had in the latest training batch, a scalar.
        `update_bn_stats` needs it to pool unbiased variances. With `momentum=None`, from the second
        batch on, it is minus the number of batches averaged.
    """

    mean: Array
    var: Array
    rows: Array


@promoting
def init(num_features: int, *, dtype: DTypeLike = float) -> tuple[dict[str, Array], Stats]:
    """Returns the parameters, a `scale` of ones and a `shift` of zeros, and fresh statistics.

    The statistics are at least float32, since a moving average stalls in half precision.
    """
    if num_features < 1:
        raise ValueError(f"num_features={num_features}, but a layer needs at least one feature.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype={dtype} is not floating point. Pass one such as jnp.float32.")
    params = {"scale": jnp.ones(num_features, dtype), "shift": jnp.zeros(num_features, dtype)}
    wide = jnp.promote_types(params["scale"].dtype, jnp.float32)
    stats = Stats(jnp.zeros(num_features, wide), jnp.ones(num_features, wide), jnp.zeros((), wide))
    return params, stats


@promoting
def apply(
    params: dict[str, Array],
    stats: Stats,
    x: ArrayLike,
    train: bool = True,
    axis: int = -1,
    eps: float = 1e-5,
    axis_name: AxisName = None,
    *,
    momentum: float | None = 0.1,
    mask: ArrayLike | None = None,
) -> tuple[Array, Stats]:
    """Returns `(x - mean) / √(var + eps) * scale + shift`, and the new statistics.

    This is batch normalisation (Ioffe and Szegedy, 2015).

    Args:
      params: the scale and the shift, as `init` returns them.
      stats: the running statistics, as `init` returns them.
      x: an array of any rank. It is reduced in at least float32, and the result has its dtype.
      train: if true, normalises by the batch's mean and biased variance, and moves `stats` toward
        its mean and unbiased variance. If false, normalises by `stats` and returns them unchanged.
      axis: the axis of the features. The positions along all the other axes are the rows.
      eps: added to the variance.
      axis_name: the mapped axis or axes whose replicas pool their rows in training.
      momentum: the batch's weight in the moving average, as in PyTorch. `None` gives all batches
        since `init` the same weight.
      mask: true at the rows that count. Its shape is that of `x` without `axis`, or a leading part
        of that, such as `(batch,)`. The other rows may hold anything, and give zeros.

    >>> params, stats = init(1)
    >>> y, stats = apply(params, stats, jnp.array([[1.0], [5.0]]), eps=0.0, momentum=1.0)
    >>> print(y.ravel().round(3), stats.mean, stats.var)
    [-1.  1.] [3.] [8.]
    """
    x = jnp.asarray(x)
    dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.result_type(float)
    _check(params, stats, x, train, axis, momentum)
    axis %= x.ndim
    axes = tuple(i for i in range(x.ndim) if i != axis)
    wide = jnp.promote_types(dtype, jnp.float32)
    x = x.astype(wide)
    shape = tuple(x.shape[i] for i in axes)
    live, rows = (None, math.prod(shape)) if mask is None else _live_rows(mask, shape, axis)

    def per_feature(v: Array) -> Array:
        return jnp.expand_dims(jnp.asarray(v, wide), axes)

    def masked(v: Array) -> Array:
        return v if live is None else jnp.where(live, v, 0)

    if train:
        check_bound(axis_name)
        replicas = replica_count(axis_name)
        if math.prod(shape) * replicas < 2:
            raise ValueError(
                f"x has shape {x.shape}, which leaves fewer than two values per feature, so it has "
                "no variance. Pass a larger batch, or train=False."
            )
        rows, total = pmean((jnp.asarray(rows, x.dtype), masked(x).sum(axes)), axis_name)
        rows *= replicas
        weight = replicas / jnp.maximum(rows, 1)
        # Moments about a first estimate of the mean do not cancel, and they correct its rounding.
        # The result is the same for any such pivot, so no derivative need pass through it.
        pivot = lax.stop_gradient(total * weight)
        x = masked(x - per_feature(pivot))
        first, second = pmean((x.sum(axes), jnp.square(x).sum(axes)), axis_name)
        offset = first * weight
        var = jnp.maximum(second * weight - jnp.square(offset), 0)
        x -= per_feature(offset)
        unbiased = var * (rows / jnp.maximum(rows - 1, 1))
        stats = _moved(stats, lax.stop_gradient(Stats(pivot + offset, unbiased, rows)), momentum)
    else:
        x, var = masked(x - per_feature(stats.mean)), stats.var
    y = x * lax.rsqrt(per_feature(var) + eps)
    y = y * per_feature(params["scale"]) + per_feature(params["shift"])
    return masked(y).astype(dtype), stats


def _moved(old: Stats, batch: Stats, momentum: float | None) -> Stats:
    """One step of the moving average, or none for a batch whose rows are all masked."""
    weight: Any = momentum
    rows = batch.rows
    if weight is None:
        # The count shares a leaf with the rows, since stored statistics have no other.
        count = jnp.where(old.rows < 0, -old.rows, jnp.sign(old.rows)) + 1
        weight = 1 / count
        rows = jnp.where(batch.rows > 0, jnp.where(count > 1, -count, rows), old.rows)

    def move(a: Array, b: Array) -> Array:
        return jnp.where(batch.rows > 0, (1 - weight) * a + weight * b, a).astype(a.dtype)

    rows = rows.astype(jnp.result_type(old.rows))
    return Stats(move(old.mean, batch.mean), move(old.var, batch.var), rows)


def _live_rows(mask: ArrayLike, shape: tuple[int, ...], axis: int) -> tuple[Array, Array]:
    """Shapes `mask` to broadcast against `x`, and counts the rows that it keeps."""
    mask = jnp.asarray(mask).astype(bool)
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"mask has shape {mask.shape}, but the rows of x have shape {shape}. Pass a mask of "
            f"that shape or of a leading part of it, such as {shape[:1]}."
        )
    rows = mask.sum(dtype=float) * math.prod(shape[mask.ndim :])
    return jnp.expand_dims(jnp.expand_dims(mask, range(mask.ndim, len(shape))), axis), rows


def _check(params: dict, stats: Stats, x: Array, train: bool, axis: int, momentum: Any) -> None:
    for name, value in ("train", train), ("axis", axis):
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"{name} is traced, but shapes the program. Make it a static argument.")
    if not isinstance(stats, Stats):
        raise TypeError(
            f"stats is a {type(stats).__name__}, not a Stats. Pass the second result of "
            "batch_norm.init, or Stats(**stats) for a checkpoint restored as a dict."
        )
    if jnp.iscomplexobj(x):
        raise TypeError(f"x is {x.dtype}. Normalise its real and imaginary parts separately.")
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"axis={axis}, but x has shape {x.shape}. Pass the axis of its features.")
    if isinstance(momentum, int | float) and not 0 <= momentum <= 1:
        raise ValueError(f"momentum={momentum} is the batch's weight. Pass 0 to 1, or None.")
    size, like = (x.shape[axis],), f"a layer for axis={axis} of x, whose shape is {x.shape}"
    matching_leaves(params, {"scale": size, "shift": size}, "params", like)
    matching_leaves(stats, {"mean": size, "var": size, "rows": ()}, "stats", like)
