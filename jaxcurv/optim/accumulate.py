"""Sums of gradients over micro-batches."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcurv._core import checks
from jaxcurv._core.trees import PyTree

__all__ = ["accumulate_gradients"]


def accumulate_gradients(
    buffer: PyTree, grads: PyTree, buffer_scale: ArrayLike = 1.0, scale: ArrayLike = 1.0
) -> PyTree:
    """Returns `buffer_scale * buffer + scale * grads`, in the buffer's dtypes.

    A `None` in `buffer`, in place of an array or of a whole subtree, is a frozen weight and stays
    `None`. A `buffer_scale` of zero overwrites whatever the buffer held, NaN included. Both scales
    are scalars and may be traced. The arithmetic is in float32 at least.

    >>> buffer = {"w": jnp.array([1.0, 2.0]), "frozen": None}
    >>> grads = {"w": jnp.array([10.0, 20.0]), "frozen": jnp.ones(3)}
    >>> accumulate_gradients(buffer, grads, scale=0.5)
    {'frozen': None, 'w': Array([ 6., 12.], dtype=float32)}
    """
    for name, value in {"buffer_scale": buffer_scale, "scale": scale}.items():
        checks.shape(name, value, (), "Pass a scalar.")

    def add(path: tuple, old: Any, grad: Any) -> Any:
        if old is None:
            return None
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "its only leaf"
        if not jax.tree.all(jax.tree.map(lambda x: x is grad, grad)) or grad is None:
            raise ValueError(
                f"grads has no array at {name}, where buffer has one. "
                "Pass its gradient, or put None in buffer to freeze it."
            )
        if jnp.shape(grad) != jnp.shape(old):
            raise ValueError(
                f"At {name}, grads has shape {jnp.shape(grad)} and buffer {jnp.shape(old)}. "
                "Start the buffer from zeros shaped like the parameters."
            )
        dtype = jnp.result_type(old)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"At {name}, buffer has dtype {dtype}, which cannot hold a gradient. "
                "Use a floating-point array, or None to freeze it."
            )
        wide = jnp.result_type(old, grad, jnp.float32)
        kept = jnp.where(jnp.equal(buffer_scale, 0), 0, jnp.asarray(old, wide))
        return (buffer_scale * kept + scale * jnp.asarray(grad, wide)).astype(dtype)

    structure: Any
    leaves, structure = jax.tree.flatten_with_path(buffer, is_leaf=lambda x: x is None)
    try:
        matched = structure.flatten_up_to(grads)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"grads does not have the structure of buffer: {error}\n"
            "Give both the structure of the parameters, with None in buffer for frozen ones."
        ) from None
    return structure.unflatten(add(*leaf, grad) for leaf, grad in zip(leaves, matched, strict=True))
