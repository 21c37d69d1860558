"""Prior precisions: reading them as users give them, and finding the best."""

from collections.abc import Callable, Sequence
from typing import Any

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


def maximize_evidence(
    log_ratio: Callable[[Shift], Array], norms: Shift, scale: Callable[[Array], Array]
) -> tuple[Shift, Array, Array]:
    """The prior `Λ` and the scale `β` of the likelihood at the evidence's maximum, and a verdict.

    The evidence is concave in `log Λ` and `log β`, and stationary where each precision is
    `γ / ‖θ‖²`, with `γ` the number of directions in `θ` that the data determine (MacKay, 1992).
    This iterates that equation in `R = Λ / β`.

    Args:
        log_ratio: `R ↦ logdet(I + R⁻¹H)`, whose gradient in `log R` is `−γ`.
        norms: `‖θ‖²` for each precision.
        scale: The best `β`, given `θᵀRθ`.
    """
    flat, structure = jax.tree.flatten(norms)
    # This floor and that of γ keep finite the precisions of parameters that are zero, or unused.
    squares = jnp.maximum(jnp.stack(flat), 1e-20)
    tolerance = float(jnp.finfo(squares.dtype).eps) ** 0.5

    def unpack(x: Array) -> Shift:
        return jax.tree.unflatten(structure, list(x))

    def best_scale(logs: Array) -> Array:
        return scale(jnp.sum(jnp.exp(logs) * squares))

    def step(state: tuple) -> tuple:
        count, logs, _ = state
        determined = -jax.grad(lambda logs: log_ratio(unpack(jnp.exp(logs))))(logs)
        determined = jnp.maximum(determined, tolerance)
        change = jnp.log(determined / (best_scale(logs) * squares)) - logs
        # The evidence's slope, so that a precision on which it hardly depends may stay unsettled.
        slope = jnp.minimum(determined, 1) * jnp.abs(jnp.expm1(-change))
        # A whole step may overshoot by as much as it moves. Two thirds of it contract.
        return count + 1, logs + 2 / 3 * change, slope.max()

    def unfinished(state: tuple) -> Array:
        return (state[0] < _MAX_STEPS) & (state[2] > tolerance)

    start = 0, jnp.full_like(squares, -jnp.log(squares.mean())), jnp.ones((), squares.dtype)
    _, logs, slope = lax.while_loop(unfinished, step, start)
    beta = best_scale(logs)
    return unpack(beta * jnp.exp(logs)), beta, slope < 1e-2
