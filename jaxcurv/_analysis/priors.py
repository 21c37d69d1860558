"""Prior precisions: reading them as users give them, and finding the best."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcurv._core import trees

# One number, or one for each parameter by its name.
Prior = Array | dict[str, Array]

_MAX_STEPS = 1000


def precision_of(prior: Prior, name: str) -> Array:
    """The precision of one parameter."""
    return prior[name] if isinstance(prior, dict) else prior


def positive(name: str, value: Any, dtype: Any) -> Array:
    """`value` as a scalar, or an error about `name` if it is known not to be a positive one."""
    is_number = trees.is_array(value) or isinstance(value, int | float)
    if not is_number or isinstance(value, bool) or np.shape(value) or np.iscomplexobj(value):
        found = f"has shape {np.shape(value)}" if np.shape(value) else f"is {value!r}"
        raise ValueError(f"{name} {found}. Pass one positive number.")
    if not isinstance(value, jax.core.Tracer) and not 0 < float(value) < np.inf:
        raise ValueError(f"{name}={value} is out of range. Pass a positive, finite number.")
    return jnp.asarray(value, dtype)


def read_prior(prior: Any, names: Sequence[str], everything: Collection[str], dtype: Any) -> Prior:
    """`prior` for the parameters `names`. An entry holds for all that lies under its path."""
    if jax.tree_util.all_leaves([prior]) or prior is None:
        return positive("prior_precision", prior, dtype)
    given = trees.named_leaves(prior)

    def entry(name: str) -> str | None:
        return next((k for k in given if name == k or name.startswith(f"{k}/")), None)

    known = set(map(entry, everything))
    faults = [f"{name} is missing" for name in names if entry(name) is None]
    if faults := faults + [f"{k} is not expected" for k in given if k not in known]:
        raise ValueError(
            f"prior_precision does not match params:{trees.listing(faults)}"
            "Pass one number, or a pytree of numbers with the structure of params or of a prefix."
        )
    return {k: positive(f"prior_precision of {k}", given[entry(k) or ""], dtype) for k in names}


def maximize_evidence(
    log_ratio: Callable[[Prior], Array], norms: Prior, scale: Callable[[Array], Array]
) -> tuple[Prior, Array, Array]:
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

    def unpack(x: Array) -> Prior:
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
