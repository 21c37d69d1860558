"""Half the χ² of a curve, for normal errors, for counts, and for errors with outliers."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcurv._core import trees
from jaxcurv._core.trees import PyTree
from jaxcurv._tracing import families
from jaxcurv._tracing.closed import Closed
from jaxcurv._tracing.marks import Loss, Root, mark
from jaxcurv.optim.minimize.problem import closed


def _half_deviance(mean: Array, counts: Array) -> Array:
    """`μ − y − y log(μ/y)`, in a form that does not cancel where the counts are large."""
    some = counts > 0
    y, safe = jnp.where(some, counts, 1), jnp.where(some, mean, 1)
    near = abs(safe - y) < y / 2
    excess = (safe - y) / y
    logarithm = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(safe) - jnp.log(y))
    return jnp.where(mean < 0, jnp.nan, jnp.where(some, y * (excess - logarithm), mean))[..., 0]


def _deviation(mean: Array, counts: Array) -> Array:
    """`√μ`. An empty bin's `μ` counts as at least one count spread over all the bins."""
    return jnp.sqrt(jnp.where(counts > 0, mean, jnp.maximum(mean, 1 / counts.shape[-2])))


def _counts_gradient(mean: Array, counts: Array) -> Array:
    return jnp.where(counts > 0, (mean - counts) / jnp.where(counts > 0, mean, 1), 1)


def _counts_root(mean: Array, counts: Array) -> Root:
    return lambda z: z / _deviation(mean, counts)


# Its curvature is the Fisher's, `1/μ`, which an empty bin has too.
_COUNTS = Loss(
    "poisson",
    _counts_gradient,
    hessian_root=_counts_root,
    residual=lambda *x: _counts_gradient(*x) * _deviation(*x),
    value=_half_deviance,
)
# Far from the data, Huber's loss is all kinks. Points this far off get the curvature `1/|r|`, as in
# reweighted least squares, which is too little to move an error bar.
_FAR = 30


def _huber_root(residuals: Array) -> Root:
    size = abs(residuals)
    return lambda z: z * jnp.where(size > _FAR, jax.lax.rsqrt(size.clip(min=1)), size <= 1)


_HUBER = dataclasses.replace(families.huber(1.0, 1.0), hessian_root=_huber_root)
LOSSES = {"normal": families.L2, "poisson": _COUNTS, "huber": _HUBER}


def _operands(kind: str, curve: Array, y: Array, sigma: Array) -> tuple[list[Array], Array]:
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
    """A loss of the parameters' leaves. `compare` gives the operands of all points."""

    compare: Closed
    kind: str = jax.tree.static()

    @classmethod
    def of(
        cls, kind: str, params: PyTree, start: dict, model: Callable, *data: PyTree
    ) -> tuple["HalfChiSquare", list[Array]]:
        """That of the leaves `start` of `params`, on `(x, y, sigma)`; and those leaves."""

        def compare(leaves: dict[str, Array], model: Callable, given: tuple) -> tuple:
            curve = jax.tree.leaves(model(trees.with_leaves(given[0], leaves), given[1]))
            points = zip(curve, *map(jax.tree.leaves, given[2:]), strict=True)
            parts, counts = zip(*(_operands(kind, *z) for z in points), strict=True)
            return list(map(jnp.concatenate, zip(*parts, strict=True))), sum(counts)

        others = trees.with_leaves(params, dict.fromkeys(start, 0.0))
        found, leaves = closed(compare, start, model, (others, *data))
        return cls(found, kind), leaves

    def __reduce__(self) -> tuple:
        """A pickle has no traced program. A `Fit` traces its model again."""
        return HalfChiSquare, (None, self.kind)

    def __call__(self, leaves: list[Array]) -> Array:
        loss, found = LOSSES[self.kind], self.compare(leaves)[0]
        assert loss.value is not None
        return mark(loss, loss.value(*found), *found).sum()

    def rows(self, leaves: list[Array], changes: Array) -> Array:
        """The rows that these changes of the first operand have in the curvature's root."""
        root = LOSSES[self.kind].hessian_root
        assert root is not None
        return jax.vmap(root(*self.compare(leaves)[0]))(changes)[..., 0]
