"""Meshes with explicit axes, under which JAX wants to be told how each result is sharded.

The model itself runs as its author sharded it. The algebra around it, which reshapes freely and
sums over sharded rows, is left to the compiler. Without such a mesh, nothing here has any effect.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxcurv._core.trees import PyTree


def explicit_mesh(*types: Any) -> AbstractMesh | None:
    """The mesh of values of these types, or else the current one, if it has explicit axes."""
    meshes = [*(x.sharding.mesh for x in types), jax.sharding.get_abstract_mesh()]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def replicated(f: Callable, like: PyTree = None) -> Callable:
    """`f`, sharded by the compiler, with results that are replicated or else sharded as `like`.

    `f` must take every array that it needs as an argument, or pass it through `closed_over`.
    """

    def call(*args: Any) -> Any:
        mesh = explicit_mesh(*map(jax.typeof, jax.tree.leaves(args)))
        if mesh is None:
            return f(*args)
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
        shardings = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec), PartitionSpec() if like is None else specs
        )
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=shardings)(*args)

    return call


def closed_over(x: Any) -> Any:
    """A replicated `x` from outside a `replicated` function, with a type that serves inside it."""
    if isinstance(x, Array) and jax.typeof(x).sharding.mesh.explicit_axes:
        return x if explicit_mesh() else jax.sharding.reshard(x, PartitionSpec())
    return x


def typed_like(x: Array, like: Array) -> Array:
    """`x` as a tangent or a cotangent of `like`: with its shape, dtype, sharding and replicas."""
    return jnp.zeros_like(like) + x.astype(like.dtype)


def sharded_like(x: Array, type: Any) -> Array:
    """`x`, sharded as values of this type are."""
    return jax.sharding.reshard(x, type.sharding) if type.sharding.mesh.explicit_axes else x
