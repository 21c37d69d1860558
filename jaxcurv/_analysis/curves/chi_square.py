"""Half the χ² of a curve, for normal errors, for counts, and for errors with outliers."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import linalg, trees
from jaxcurv._tracing import families
from jaxcurv._tracing.closed import Closed
from jaxcurv._tracing.marks import Loss, Root, mark


def _half_deviance(mean: Array, counts: Array) -> Array:
    """`μ − y − y log(μ/y)`, in a form that does not cancel where the counts are large."""
    some = counts > 0
    y, safe = jnp.where(some, counts, 1), jnp.where(some, mean, 1)
    near = abs(safe - y) < y / 2
    excess = (safe - y) / y
    logarithm = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(safe) - jnp.log(y))
    return jnp.where(mean < 0, jnp.nan, jnp.where(some, y * (excess - logarithm), mean))[..., 0]


def _over_deviation(x: Array, mean: Array) -> Array:
    return linalg.ratio(x, jnp.sqrt(jnp.where(mean > 0, mean, 1)) * (mean > 0))


def _counts_root(mean: Array, counts: Array) -> Root:
    return lambda z: _over_deviation(z, mean)


# Its curvature is the Fisher's, `1/μ`, which an empty bin has too.
_COUNTS = Loss(
    "poisson",
    lambda mean, counts: 1 - linalg.ratio(counts, mean),
    hessian_root=_counts_root,
    residual=lambda mean, counts: _over_deviation(mean - counts, mean),
    value=_half_deviance,
)
LOSSES = {"normal": families.L2, "poisson": _COUNTS, "huber": families.huber(1.0, 1.0)}


def operands(kind: str, curve: Array, y: Array, sigma: Array) -> tuple[list[Array], Array]:
    """What the loss takes, and how many numbers were measured. A point with no value costs nothing.

    Invalid data give NaN, so that a traced fit of them fails.
    """
    kept = ~jnp.isnan(y) & jnp.isfinite(sigma)
    y, sigma = jnp.where(kept, y, 1), jnp.where(kept, sigma, 1)
    if kind == "poisson":
        found = [jnp.where(kept, curve, 1) * jnp.where(y < 0, jnp.nan, 1), y]
    else:
        found = [jnp.where(kept, curve - y, 0) / jnp.where(sigma > 0, sigma, jnp.nan)]
    parts = [families.real_parts(x) for x in found]
    return [x.reshape(-1, 1) for x in parts], parts[0].shape[-1] * kept.sum(dtype=jnp.int32)


@trees.record
class HalfChiSquare:
    """A loss of the parameters' leaves. `compare` gives the `operands` of all points."""

    compare: Closed
    kind: str = jax.tree.static()

    def __call__(self, leaves: list[Array]) -> Array:
        loss, found = LOSSES[self.kind], self.compare(leaves)[0]
        assert loss.value is not None
        return mark(loss, loss.value(*found), *found).sum()

    def rows(self, leaves: list[Array], changes: Array) -> Array:
        """The rows that these changes of the first operand have in the curvature's root."""
        root = LOSSES[self.kind].hessian_root
        assert root is not None
        return jax.vmap(root(*self.compare(leaves)[0]))(changes)[..., 0]
