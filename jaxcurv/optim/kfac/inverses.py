"""Inverts damped factors: similar sizes in one batch, and each batch shared out among devices."""

import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxcurv._core import kernels, linalg, replicas, sweeps
from jaxcurv._core.replicas import AxisName
from jaxcurv._core.shards import free_mesh

# From this width on, an inversion costs as much as several steps.
WIDE = 256
# An inverse that is off by less than this is within the noise of the factors' estimates.
DRIFT = 0.25
# From this width on, one device inverts each stack by itself, and so only those that have drifted.
# Below it, the kernels that a batch saves count for more.
_UNBATCHED = 512
# The work that padding may add to a batch of inversions, which then compiles once.
_SLACK = 256**3


def shifted(factor: Array, shift: Array, trace: Array) -> Array:
    """Each matrix with `shift` added to its diagonal, or its rounding error where that is more."""
    if factor.ndim == 3:
        # Rounding leaves a singular Gram matrix indefinite by a few units in the last place of
        # each entry. Cholesky's error is relative to each row's own scale too.
        own = linalg.diagonal(factor)
        scales = jnp.where(own > 0, factor.shape[2] * own, trace * (shift == 0))
        shift = jnp.maximum(shift, linalg.ROUNDING * jnp.finfo(factor.dtype).eps * scales)
    return linalg.add(factor, jnp.broadcast_to(shift.astype(factor.dtype), factor.shape[:2]))


def invert(
    factors: list[Array], axis_name: AxisName, old: list[Array] | None = None
) -> list[Array]:
    """The inverses of stacks of positive definite matrices; NaN for any that is not.

    Wide ones keep their `old` inverses, if there are any, until these have drifted.
    """
    given, factors = factors, list(map(linalg.to_squares, factors))
    inverses = {i: linalg.ratio(1, x) for i, x in enumerate(factors) if x.ndim == 2}
    numbers = [i for i, x in enumerate(factors) if x.ndim == 3]
    first = 0
    alone = replicas.replica_count(axis_name) == 1 and not any(map(free_mesh, factors))

    def kind(width: int) -> Hashable:
        return object() if alone and width >= _UNBATCHED else width < WIDE

    for group in kernels.groups([factors[i] for i in numbers], 3, _SLACK, kind):
        members = [numbers[i] for i in group]
        batch = _batch([factors[i] for i in members])
        renew = functools.partial(_share, batch, first, axis_name)
        first += _workers(len(batch), replicas.replica_count(axis_name))[0]
        if (
            old is None
            or batch.shape[1] < WIDE
            or any(linalg.is_blocked(given[i]) for i in members)
        ):
            batch = renew()
        else:
            batch = _unless_fresh(batch, _batch([old[i] for i in members]), renew)
        inverses.update(
            zip(members, kernels.apart(batch, [factors[i] for i in members]), strict=True)
        )
    return [linalg.from_squares(inverses[i], x) for i, x in enumerate(given)]


def is_sound(inverses: Array) -> Array:
    """Whether each of `invert`'s results is finite, which one entry of each block tells."""
    corners = inverses[:, :1] if inverses.ndim == 2 else inverses[:, :: inverses.shape[2], 0]
    return jnp.isfinite(corners).all(1)


def _batch(stacks: list[Array]) -> Array:
    """The stacks as one, with each matrix filled up by the identity."""
    batch = kernels.together(stacks)
    widths = np.concatenate([[x.shape[1]] * len(x) for x in stacks])[:, None]
    filling = jnp.arange(batch.shape[1])[None] >= widths
    return linalg.add(batch, filling.astype(batch.dtype)) if np.ptp(widths) else batch


def _unless_fresh(matrices: Array, inverses: Array, renew: Callable[[], Array]) -> Array:
    """Each of the old `inverses` that still fits its matrix, and else the one from `renew()`."""
    fresh = _drift(matrices, inverses)[:, None, None] < DRIFT
    return lax.cond(fresh.all(), lambda: inverses, lambda: jnp.where(fresh, inverses, renew()))


def _drift(matrices: Array, inverses: Array) -> Array:
    """How far each product's eigenvalues are from 1: a root mean square, from probes."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (1, matrices.shape[1], 4))
    probes = jnp.zeros_like(matrices[:, :, :4]) + signs.astype(matrices.dtype)
    times = functools.partial(linalg.einsum, "sij,sjk->sik")
    left = times(inverses, times(matrices, probes)) - probes
    right = times(matrices, times(inverses, probes)) - probes
    return jnp.sqrt(abs(jnp.mean(left * right, (1, 2))))


def _workers(matrices: int, count: int) -> tuple[int, int]:
    """How many of `count` replicas get work, and how many matrices each."""
    each = math.ceil(matrices / count)
    return math.ceil(matrices / each), each


def _share(batch: Array, first: int, axis_name: AxisName) -> Array:
    """Inverts `batch` on the replicas from number `first` on."""
    count = replicas.replica_count(axis_name)
    if count == 1:
        return _share_over_mesh(batch, first)
    workers, each = _workers(len(batch), count)
    turn = (replicas.replica_index(axis_name) - first) % count
    padded = jnp.pad(batch, [(0, workers * each - len(batch)), (0, 0), (0, 0)], mode="edge")
    own = lax.dynamic_slice_in_dim(padded, turn * each, each)
    own = lax.cond(turn < workers, sweeps.inverse, jnp.zeros_like, own)
    zeros = replicas.vary(jnp.zeros_like(padded), axis_name)
    placed = lax.dynamic_update_slice_in_dim(zeros, own, turn * each, 0)
    return lax.psum(placed[: len(batch)], replicas.axis_names(axis_name))


def _share_over_mesh(batch: Array, first: int) -> Array:
    """Inverts `batch` on the devices of its mesh, if it has one, in rounds of one matrix for each.

    A round is whole on every device. Were it sharded, the compiler would go on to shard a state
    that its owner keeps replicated. Only one round at a time is, since the state may be too large.
    """
    mesh = free_mesh(batch)
    if mesh is None or len(batch) == 1:
        return sweeps.inverse(batch)
    share = functools.partial(_share, first=first, axis_name=mesh.axis_names)
    share = jax.shard_map(share, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())
    workers, shape = min(len(batch), mesh.size), batch.shape[1:]
    padded = jnp.pad(batch, [(0, -len(batch) % workers), (0, 0), (0, 0)])
    rounds = padded.reshape(workers, -1, *shape).swapaxes(0, 1)
    return lax.map(share, rounds).swapaxes(0, 1).reshape(-1, *shape)[: len(batch)]
