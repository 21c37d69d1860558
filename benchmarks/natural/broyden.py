"""The self-scaled Broyden method (Al-Baali, 1998), with a dense inverse Hessian.

Urbán and others (2025) found it the most accurate quasi-Newton method for these networks.
"""

import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree


def _updated(inverse, s, y, curvature):
    """After the step `s`, which changed the gradient by `y`. `curvature` is `sᵀ inverse⁻¹ s`."""
    image, ys = inverse @ y, y @ s
    b, h = curvature / ys, y @ image / ys
    a = jnp.maximum(h * b - 1, jnp.finfo(s.dtype).eps)
    low = jnp.minimum(1, h * (1 - jnp.sqrt(a / (a + 1))))
    theta = jnp.maximum((low - 1) / a, jnp.minimum(1 / low, (1 - b) / b))
    sigma, high = 1 + a * theta, jnp.minimum(1, 1 / b)
    root = sigma ** (1 / (1 - len(s)))
    tau = jnp.where(
        theta <= 0, jnp.minimum(high * root, sigma), high * jnp.minimum(root, 1 / theta)
    )
    v, phi = s / ys - image / (h * ys), (1 - theta) / sigma
    weights = jnp.stack([-1 / (h * ys * tau), phi * h * ys / tau, 1 / ys])
    sound = (ys > 0) & (tau > 0) & jnp.isfinite(weights.sum() + v.sum())
    terms = zip(jnp.where(sound, weights, 0), (image, jnp.where(sound, v, 0), s), strict=True)
    return inverse * jnp.where(sound, 1 / tau, 1) + sum(jnp.outer(w * x, x) for w, x in terms)


def broyden():
    def init(params):
        x = ravel_pytree(params)[0]
        return jnp.eye(len(x)), x, 0 * x, 0 * x

    def update(grads, state, params):
        (x, unravel), g = ravel_pytree(params), ravel_pytree(grads)[0]
        inverse, last_x, last_g, direction = state
        s = x - last_x
        rate = s @ direction / (direction @ direction)
        inverse = _updated(inverse, s, g - last_g, -rate * (s @ last_g))
        direction = -inverse @ g
        return unravel(direction), (inverse, x, g, direction)

    search = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")
    return optax.chain(optax.GradientTransformation(init, update), search)
