"""Running averages of the factors and their damped inverses, each refreshed on its own period."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv import linalg, trees
from jaxcurv.factors import Factors
from jaxcurv.layout import Block, Layout, Statistics, kronecker_factors
from jaxcurv.matrix import Space
from jaxcurv.optim import settings
from jaxcurv.optim.inverses import invert, shifted
from jaxcurv.replicas import AxisName

# The damping that the optimizer chooses for a block, as a share of its mean eigenvalue.
RELATIVE_DAMPING = 0.01
MAX_PERIOD = 50


class Curvature(NamedTuple):
    """What the preconditioner remembers.

    Attributes:
        statistics: The running average of `Factors.blocks`.
        weight: The sum of the decayed weights of the batches in that average.
        inverses: By block, the damped inverses of `"a"` and `"g"`, or of the `"diagonal"`.
        inverse_elsewhere: What multiplies the gradient of entries that no block covers.
        damping: That of `inverses`; its mean over all entries, where each block has its own.
        statistics_due: The count of steps at which to estimate factors next.
        inverses_due: The same for inverting them.
    """

    statistics: Statistics
    weight: Array
    inverses: Statistics
    inverse_elsewhere: Array
    damping: Array
    statistics_due: Array
    inverses_due: Array


def all_finite(tree: trees.PyTree) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool))


def keep_unless(condition: Array, new: trees.PyTree, old: trees.PyTree) -> trees.PyTree:
    """`new`, in the dtypes of `old`, if `condition` holds, and otherwise `old`."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y).astype(y.dtype), new, old)


def blank(outline: Statistics, dtype: Any) -> Curvature:
    """The state before any batch, for statistics of these shapes."""

    def inverses(block: dict[str, Array]) -> dict[str, Array]:
        return (
            block if "diagonal" in block else dict(zip("ag", kronecker_factors(block), strict=True))
        )

    shapes = outline, {name: jax.eval_shape(inverses, block) for name, block in outline.items()}
    statistics, inverted = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    # Each leaf has a buffer of its own, so that a step can donate them all.
    weight, elsewhere, damping = (jnp.zeros((), dtype) for _ in range(3))
    due = (jnp.zeros((), jnp.int32) for _ in range(2))
    return Curvature(statistics, weight, inverted, elsewhere, damping, *due)


def precondition(layout: Layout, state: Curvature, grads: dict[str, Array]) -> dict[str, Array]:
    """`F⁻¹ grads`, by two matrix products for each Kronecker block."""

    def kronecker(block: Block, x: Array) -> Array:
        inverses = state.inverses[block.name]
        return linalg.sandwich(inverses["a"], x, inverses["g"])

    def diagonal(name: str | None, x: Array) -> Array:
        return x * (state.inverses[name]["diagonal"] if name else state.inverse_elsewhere)

    return layout.map(grads, kronecker, diagonal)


def multiply(layout: Layout, state: Curvature, v: dict[str, Array]) -> dict[str, Array]:
    """The running curvature times `v`."""
    return Factors(state.statistics, layout, Space.of(v)).multiply(v)


def inner(x: dict[str, Array], y: dict[str, Array]) -> Array:
    """The inner product of two vectors."""
    return jnp.asarray(sum(jnp.sum(x[name] * y[name]) for name in x))


@dataclasses.dataclass(frozen=True)
class Refresher:
    """When and how a `Curvature` is renewed; `scale_by_kfac` explains each field."""

    damping: Any
    decay: Any
    statistics_period: Any
    inverse_period: Any
    axis_name: AxisName

    def __post_init__(self) -> None:
        settings.check("damping", self.damping, settings.NON_NEGATIVE, schedule=True)
        settings.check("decay", self.decay, settings.FRACTION, optional=False)
        settings.check("statistics_period", self.statistics_period, settings.PERIOD)
        settings.check("inverse_period", self.inverse_period, settings.PERIOD)

    def refresh(
        self,
        state: Curvature,
        count: Array,
        grads: dict[str, Array],
        estimate: Callable[[], Statistics],
        ready: bool,
    ) -> tuple[Curvature, Array]:
        """Does what is due after `count` steps, and tells whether the batch's factors were finite.

        If they are `ready`, `estimate` costs nothing and is always due. Work that a bad or an empty
        batch prevents stays due.
        """

        def average(state: Curvature) -> tuple[Curvature, Array]:
            return self._average(state, count, grads, estimate())

        def leave(state: Curvature) -> tuple[Curvature, Array]:
            # Comparing a leaf gives the flag the same variance over replicas as in `average`.
            return state, state.weight >= 0

        due = count >= state.statistics_due
        new, finite = average(state) if ready else lax.cond(due, average, leave, state)
        # Left to itself, the optimizer inverts only right after it has new statistics.
        fresh = (
            ready or self.inverse_period is not None or new.statistics_due != state.statistics_due
        )
        due = (count >= new.inverses_due) & fresh & finite & (new.weight > 0)
        return lax.cond(due, lambda x: self._invert(x, count, grads), lambda x: x, new), finite

    def _next(self, count: Array, period: Any, multiple: int) -> Array:
        """When work is due again. The steps shrink as `1/√count`, so the periods grow as `√count`."""
        if period is None:
            period = jnp.clip(multiple * jnp.sqrt(count) / 2, 1, multiple * MAX_PERIOD)
        return count + jnp.asarray(period).astype(count.dtype)

    def _average(
        self, state: Curvature, count: Array, grads: dict[str, Array], batch: Statistics
    ) -> tuple[Curvature, Array]:
        finite = all_finite((batch, grads)) & (state.weight >= 0)
        cotangents = [
            x for block in batch.values() for field, x in block.items() if field[0] in "gd"
        ]
        filled = jnp.any(jnp.array([jnp.any(x != 0) for x in cotangents], bool))
        # Dividing by the sum of the weights leaves no bias toward the zeros that it starts from.
        weight = self.decay * state.weight + 1
        new = state._replace(
            statistics=jax.tree.map(lambda x, y: x + (y - x) / weight, state.statistics, batch),
            weight=weight,
            statistics_due=self._next(count, self.statistics_period, 1),
        )
        return keep_unless(finite & filled, new, state), finite

    def _invert(self, state: Curvature, count: Array, grads: dict[str, Array]) -> Curvature:
        blocks = state.statistics
        pairs = {name: kronecker_factors(x) for name, x in blocks.items() if "diagonal" not in x}
        dampings, damping, elsewhere = self._dampings(blocks, pairs, count)
        factors = {
            name: {"diagonal": (block["diagonal"] + dampings[name]).reshape(1, -1)}
            for name, block in blocks.items()
            if name not in pairs
        }
        for name, pair in pairs.items():
            shifts = linalg.split_damping(*pair, dampings[name])
            factors[name] = dict(zip("ag", map(shifted, pair, shifts), strict=True))
        leaves, structure = jax.tree.flatten(factors)
        found = structure.unflatten(invert(leaves, self.axis_name))
        found = jax.tree.map(lambda x, old: x.reshape(old.shape), found, state.inverses)
        new = state._replace(
            # The two factors of a block share its damping, so they are kept or replaced together.
            inverses={
                k: keep_unless(all_finite(x), x, state.inverses[k]) for k, x in found.items()
            },
            inverse_elsewhere=linalg.ratio(1, elsewhere),
            damping=damping,
            inverses_due=self._next(count, self.inverse_period, 2),
        )
        return keep_unless(all_finite(grads), new, state)

    def _dampings(
        self, blocks: Statistics, pairs: dict[str, tuple[Array, Array]], count: Array
    ) -> tuple[dict[str, Array], Array, Array]:
        """The damping of each block's matrices, its mean, and that of entries outside the blocks."""
        if self.damping is not None:
            damping = jnp.asarray(settings.at_step(self.damping, count)) * 1.0
            return dict.fromkeys(blocks, damping), damping, damping
        means, sizes = {}, {}
        for name, block in blocks.items():
            if name in pairs:
                means[name] = math.prod(linalg.trace(x) / x.shape[1] for x in pairs[name])
                sizes[name] = math.prod(x.shape[1] for x in pairs[name]) * len(pairs[name][0])
            else:
                means[name], sizes[name] = block["diagonal"].mean(), block["diagonal"].size
        total = sum(sizes.values())
        overall = jnp.asarray(sum(jnp.mean(means[name]) * (sizes[name] / total) for name in blocks))
        # Where nothing is known of the curvature, the model's mean is the cautious guess.
        dampings = {k: jnp.where(x > 0, RELATIVE_DAMPING * x, overall) for k, x in means.items()}
        return dampings, RELATIVE_DAMPING * overall, overall
