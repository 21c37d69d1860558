"""A complex parameter as two real ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree


class _Parts(NamedTuple):
    real: Any
    imag: Any


def split(tree: PyTree) -> PyTree:
    """`tree`, with a pair in place of each complex leaf."""

    def parts(x: Any) -> Any:
        if not trees.is_inexact(x) or not jnp.issubdtype(jnp.result_type(x), jnp.complexfloating):
            return x
        x = jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)
        return _Parts(x.real, x.imag)

    return jax.tree.map(parts, tree)


def join(tree: PyTree) -> PyTree:
    """The inverse of `split`. A pair of `None` becomes one."""

    def whole(x: Any) -> Any:
        if not isinstance(x, _Parts):
            return x
        return None if x.real is None else lax.complex(*x)

    return jax.tree.map(whole, tree, is_leaf=lambda x: isinstance(x, _Parts))


@trees.record
class OfParts:
    """`f`, for a first argument that is `split`."""

    f: Callable

    def __call__(self, params: PyTree, *args: Any) -> Any:
        return self.f(join(params), *args)


def mask_of_parts(mask: PyTree) -> PyTree:
    """A mask, or a function that gives one, for parameters that are `split`."""
    return OfParts(mask) if trees.is_function(mask) else mask
