"""Prior precisions: reading them as users give them, and finding the best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import trees
from jaxcurv._matrices.base import Space
from jaxcurv._matrices.inverses import Shift

_MAX_STEPS = 1000


def read(what: str, tree: Any, space: Space, names: Sequence[str]) -> Shift:
    """`tree`, called `what`, for the parameters `names`: one number, or an entry for each of them.

    An entry holds for all that lies under its path, and is a number or has its parameter's shape.
    """

    def entry(label: str, value: Any, shape: tuple) -> Array:
        if not trees.is_number(value) or isinstance(value, bool) or np.iscomplexobj(value):
            raise ValueError(f"{label} is {value!r}. Pass a real number.")
        if np.shape(value) not in ((), shape):
            raise ValueError(
                f"{label} has shape {np.shape(value)}. Pass one number, or an array shaped like "
                "its parameter."
            )
        return jnp.asarray(value, space.dtype)

    floats = space.floats
    if jax.tree_util.all_leaves([tree]) or tree is None:
        if not np.shape(tree) or len(space.leaves) > 1:
            return entry(what, tree, ())
        return {k: entry(what, tree, floats[k].shape) for k in names}
    given = trees.named_leaves(tree)

    def path(name: str) -> str | None:
        return next((k for k in given if name == k or name.startswith(f"{k}/")), None)

    known = {path(name) for name, _, _ in space.leaves}
    faults = [f"{name} is missing" for name in names if path(name) is None]
    if faults := faults + [f"{k} is not expected" for k in given if k not in known]:
        raise ValueError(
            f"{what} does not match params:{trees.listing(faults)}"
            "Pass one number, or a pytree with the structure of params or of a prefix."
        )
    return {k: entry(f"{what} of {k}", given[path(k) or ""], floats[k].shape) for k in names}


class _Iterate(NamedTuple):
    steps: Any
    logs: Array
    slope: Array


def maximize_evidence(
    log_ratio: Callable[[Shift, Array], Array], norms: Shift, squares: Array, counts: Array
) -> tuple[Shift, Array, Array]:
    """The prior `Λ` and the noises `σ` at the evidence's maximum, and whether that was found.

    There each precision is `γ / ‖θ‖²`, with `γ` the number of directions in `θ` that the data
    determine, and each variance is `Σr² / (n − γ)`, with `γ` the number that its observations do
    (MacKay, 1992). This iterates those equations.

    Args:
        log_ratio: `Λ, σ ↦ logdet(I + Λ⁻¹H)`, whose gradient in `log Λ` and in `log σ²` is `−γ`.
        norms: `‖θ‖²` for each precision.
        squares: `Σr²` for each noise, with weights that average 1. There may be none.
        counts: `n` for each.
    """
    flat, structure = jax.tree.flatten(norms)
    norms, size = jnp.stack(flat), len(flat)
    eps = float(jnp.finfo(norms.dtype).eps)
    # This floor and that of γ keep finite the precisions of parameters that are zero, or unused.
    norms = jnp.maximum(norms, jnp.where(norms.max() > 0, eps**2 * norms.max(), 1e-20))
    sums = jnp.log(jnp.concatenate([norms, squares.astype(norms.dtype)]))

    def unpack(logs: Array) -> tuple[Shift, Array]:
        """From the logarithms of the precisions of both."""
        return jax.tree.unflatten(structure, list(jnp.exp(logs[:size]))), jnp.exp(-logs[size:] / 2)

    def step(old: _Iterate) -> _Iterate:
        logs = old.logs
        slopes = -jax.grad(lambda logs: log_ratio(*unpack(logs)))(logs)
        free = jnp.maximum(slopes.at[size:].add(counts.astype(slopes.dtype)), eps**0.5)
        change = jnp.log(free) - sums - logs
        # The evidence's slope, so that a precision on which it hardly depends may stay unsettled.
        slope = jnp.minimum(free, 1) * jnp.abs(jnp.expm1(-change))
        # A whole step may overshoot by as much as it moves. Two thirds of it contract.
        return _Iterate(old.steps + 1, logs + 2 / 3 * change, slope.max())

    def unfinished(state: _Iterate) -> Array:
        return (state.steps < _MAX_STEPS) & (state.slope > eps**0.5)

    first = [jnp.full(size, -jnp.log(norms.mean())), jnp.log(counts) - sums[size:]]
    start = _Iterate(0, jnp.concatenate(first).astype(sums.dtype), jnp.ones((), sums.dtype))
    found = lax.while_loop(unfinished, step, start)
    return *unpack(found.logs), found.slope < 1e-2
