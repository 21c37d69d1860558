"""The minimum as a function of the data, with its derivative by the implicit function theorem."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxcurv._core import linalg, trees
from jaxcurv._core.vectors import Leaves, ravel, unravel
from jaxcurv._estimation.options import Options
from jaxcurv._tracing import derivatives
from jaxcurv.optim.minimize.point import Box
from jaxcurv.optim.minimize.saddles import search_past_saddles
from jaxcurv.optim.minimize.search import Solution
from jaxcurv.optim.objective import Objective

_GROUP = 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def solve(loss: Callable[[Leaves], Array], start: Leaves, box: Box, max_steps: int) -> Solution:
    """Minimises `loss`, which is a pytree of arrays, within the `box` of the raveled `start`.

    Of the point, only `x`, `loss` and `size` have derivatives.
    """
    run = functools.partial(_search, max_steps=max_steps)
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves((loss, start, box))]
    alone = all(x.empty for x in meshes) and jax.default_backend() == "cpu"
    return (_in_groups(run) if alone else run)(loss, start, box)


@jax.jit(static_argnames="max_steps")
@jax.default_matmul_precision("highest")
def _search(loss: Callable, start: Leaves, box: Box, max_steps: int) -> Solution:
    def around(x: Array) -> Objective:
        leaves, options = unravel(x, start), Options(loss, mode="exact_GGN")
        return Objective("minimize", options, leaves, (), trees.named_leaves(leaves))

    return search_past_saddles(around, ravel(start), box, max_steps)


def _in_groups(f: Callable) -> Callable:
    """`f`, which `vmap` runs a group at a time.

    Each fit takes as many rounds as the slowest. A group ends sooner, and stays in cache.
    """
    grouped = jax.custom_batching.custom_vmap(f)

    @grouped.def_vmap
    def rule(size: int, batched: Any, *args: Any) -> tuple:
        axes = tuple(jax.tree.map(lambda x: 0 if x else None, list(batched)))

        def group(index: Array) -> Solution:
            own = jax.tree.map(lambda b, x: x[index] if b else x, tuple(batched), args)
            return jax.vmap(f, axes)(*own)

        if size <= _GROUP:
            found = jax.vmap(f, axes)(*args)
        else:
            indices = jnp.arange(size + -size % _GROUP).clip(max=size - 1).reshape(-1, _GROUP)
            found = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:size], lax.map(group, indices))
        return found, jax.tree.map(lambda _: True, found)

    return grouped


@functools.partial(solve.defjvp, symbolic_zeros=True)
@trees.promoting
@jax.default_matmul_precision("highest")
def _solve_jvp(max_steps: int, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    """The free entries keep a gradient of zero, so `dx = −H⁻¹ dg`. Others follow their bounds."""
    loss, start, box = primals
    found = solve(loss, start, box, max_steps)
    point = found.point
    x, moved = point.x, jnp.zeros_like(point.x)
    if box is not None:
        lower, upper = map(derivatives.instantiated, tangents[2])
        moved = jnp.where(point.free, 0, jnp.where(x == box[0], lower, (x == box[1]) * upper))
    # In this basis the Hessian is near the identity, so forming it loses no digits.
    basis = linalg.ratio(point.free, point.lengths)[:, None] * jnp.linalg.inv(point.root)

    def with_slope(loss: Callable, x: Array, z: Array) -> tuple[Array, Array]:
        return derivatives.value_and_grad(lambda z: loss(unravel(x + basis @ z, start)), z)

    zeros = jnp.zeros_like(x)
    push = derivatives.pushforward(with_slope, (loss, x, zeros), tangents[0])
    change, slope = push(tangents[0], moved, zeros)
    push = derivatives.pushforward(lambda _, z: with_slope(loss, x, z)[1], ((), zeros), ())
    hessian = jax.vmap(lambda z: push((), z))(jnp.eye(len(x), dtype=x.dtype))
    inverse = jnp.linalg.pinv(hessian, rtol=jnp.finfo(x.dtype).eps ** 0.5, hermitian=True)
    change = change.astype(x.dtype)
    zero: Any = jax.tree.map(lambda y: zero_from_primal(y, symbolic_zeros=True), found)
    own = {
        "x": moved - basis @ (inverse @ slope),
        "loss": change,
        "size": linalg.ratio(change, point.size),
    }
    return found, zero._replace(point=zero.point._replace(**own))
