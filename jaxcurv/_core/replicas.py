"""Named axes: what `pmap`, `shard_map` and `vmap` need in order to give one answer."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core.trees import PyTree

AxisName = Hashable | tuple[Hashable, ...] | None


def axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    """Spells no axis, one axis or several as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def unbound_axes(axis_name: AxisName) -> list[Hashable]:
    """The names that no enclosing map binds."""
    unbound = []
    for name in axis_names(axis_name):
        try:
            lax.axis_size(name)
        except NameError:
            unbound.append(name)
    return unbound


def check_bound(axis_name: AxisName) -> None:
    """Raises unless the caller runs inside a map over every one of these axes."""
    if unbound := unbound_axes(axis_name):
        raise ValueError(
            f"axis_name={axis_name!r}, but no enclosing map binds {unbound[0]!r}. Call this "
            "inside jax.shard_map, jax.pmap or jax.vmap with that axis name. Under plain jax.jit, "
            "sharded or not, leave axis_name out."
        )


def replica_index(axis_name: AxisName) -> Array | int:
    """This replica's number, counted over all the axes."""
    return lax.axis_index(axis_names(axis_name)) if axis_names(axis_name) else 0


def replica_count(axis_name: AxisName) -> int:
    """The number of replicas, counted over all the axes."""
    return lax.axis_size(axis_names(axis_name)) if axis_names(axis_name) else 1


def vary(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Makes each array the replica's own, without changing its value.

    Under `shard_map` with `check_vma=True`, the gradient of a replicated array arrives summed over
    the replicas. That of a varying one does not, as under every other map.
    """
    if not axis_names(axis_name):
        return tree
    zero = 0 * replica_index(axis_name)
    return jax.tree.map(lambda x: x + jnp.asarray(zero, jnp.result_type(x)), tree)


def vary_like(tree: PyTree, like: PyTree) -> PyTree:
    """Under `shard_map`, makes `tree` the replica's own wherever an array of `like` is."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    zero = sum(jnp.zeros_like(x, bool).any() for x in jax.tree.leaves(like))
    return jax.tree.map(lambda x: x + jnp.asarray(zero, x.dtype), tree)


def zeros(axis_name: AxisName, stack: tuple[int, ...], like: Any) -> Array:
    """The replica's own zeros for a `stack` of arrays with the shape and dtype of `like`."""
    return vary(jnp.zeros(stack + like.shape, like.dtype), axis_name)


def psum(tree: PyTree, axis_name: AxisName) -> PyTree:
    """The sum over the replicas, if there are any."""
    return jax.tree.map(lambda x: replica_count(axis_name) * x, pmean(tree, axis_name))


def pmean(tree: PyTree, axis_name: AxisName) -> PyTree:
    """The mean over the replicas, if there are any."""
    if not axis_names(axis_name):
        return tree
    return lax.pmean(vary(tree, axis_name), axis_names(axis_name))
