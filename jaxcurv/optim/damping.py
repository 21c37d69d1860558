"""The damping: what is added to each factor's diagonal before it is inverted."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv.optim.stacks import Named, Stacks

# The least chosen damping of a factor, as a share of its mean eigenvalue. Directions far below the
# mean carry more noise than signal.
SHARE = 0.25
# Two variances are of different scales if their ratio is beyond this one.
DECADE = 10


class Evidence(NamedTuple):
    """What the chosen damping goes by, beside the factors.

    Attributes:
        before: The factors before the last batch was taken in.
        weight: The inverse of that batch's share in the average; infinite if there was none.
        scale: The step rule's multiplier of the damping, in (0, 1].
        slope: The length of the gradient.
        rows: Each matrix's rows in a batch.
        tables: The parameters whose rows are looked up.
    """

    before: dict[str, Kronecker]
    weight: Array
    scale: Any
    slope: Array
    rows: Named
    tables: Collection[str]


@dataclasses.dataclass(frozen=True)
class Damping:
    """The number or schedule that was `given`, or else a share of each block's mean eigenvalue."""

    given: Any

    def __post_init__(self) -> None:
        checks.check("damping", self.given, checks.NON_NEGATIVE, schedule=True)

    def choose(
        self, stacks: Stacks, factors: dict[str, Kronecker], count: Array, evidence: Evidence
    ) -> tuple[dict[str, Kronecker], Array]:
        """The diagonals to add to each stack's factors, and the mean damping over all entries."""
        if self.given is not None:
            damping = jnp.asarray(checks.at_step(self.given, count)) * 1.0
            return {k: _split(x, damping, k in stacks.vectors) for k, x in factors.items()}, damping
        sizes = {name: float(math.prod(x.shape[1:])) for name, x in factors.items()}
        means = {name: x.traces() / sizes[name] for name, x in factors.items()}
        # A curvature so small beside the gradient could only make the direction overflow.
        known = {k: x > jnp.finfo(x.dtype).eps ** 2 * evidence.slope for k, x in means.items()}
        entries = jnp.asarray(sum(sizes[k] * x.sum() for k, x in known.items()))
        mean = linalg.ratio(sum(sizes[k] * x.sum() for k, x in means.items()), entries)
        # Where nothing is known of a block, the model's mean is the cautious guess. Where nothing
        # is known at all, the direction is the gradient's, with length 1.
        guess = kernels.once(jnp.where(entries > 0, mean, evidence.slope))
        shifts, total = {}, 0.0
        for name, block in factors.items():
            stack, rows = stacks.stacks[name], evidence.rows[name][:, 0]
            # The eigenvalues of an average over `rows` scatter by `√(width / rows)` of their mean.
            scatter = jnp.sqrt(block.a.shape[1] / rows[:, 0])
            on_a = 1 if name in stacks.vectors else jnp.maximum(scatter, SHARE)
            chosen = on_a * SHARE * evidence.scale * means[name]
            total += sizes[name] * chosen.sum()
            damping = jnp.where(known[name], chosen, guess)
            shifts[name] = even = _split(block, damping, name in stacks.vectors)
            if name not in stacks.vectors:
                tilt = jnp.sqrt(on_a / SHARE)[:, None]
                before = evidence.before[name].a
                own = _by_input(block.a, before, evidence.weight, stack.biased, rows)
                # A row that has a gradient was looked up at least once, however rare it is.
                least = stack.among(evidence.tables)[:, 0] / rows
                shifts[name] = Kronecker(jnp.maximum(even.a * tilt * own, least), even.g / tilt)
        return shifts, jnp.where(entries > 0, linalg.ratio(total, entries), guess)


def _split(block: Kronecker, damping: Array, vector: bool) -> Kronecker:
    """Factored damping. A vector has no `A` of its own, so its `G` takes it all."""
    on_a, on_g = linalg.split_damping(block.a, block.g, damping)
    if vector:
        on_a, on_g = jnp.zeros_like(on_a), jnp.zeros_like(on_g) + damping
    return Kronecker(on_a[:, None], on_g[:, None])


def _variances(a: Array, biased: np.ndarray) -> tuple[Array, Array]:
    """The variance of each input about what a bias absorbs, and where the bias is."""
    squares = linalg.diagonal(a)
    if a.ndim == 2 or linalg.is_blocked(a):
        return squares, jnp.zeros_like(squares, bool)
    ones = jnp.where(biased[:, None], squares[:, -1:], 0)
    last = np.arange(a.shape[1])[None] == a.shape[1] - 1
    return squares - linalg.ratio(a[:, -1] ** 2, ones), last & (ones > 0)


def _by_input(a: Array, before: Array, weight: Array, biased: np.ndarray, rows: Array) -> Array:
    """The share of its factor's damping that each input gets.

    One input with a large scale or shift sets the mean eigenvalue, and would drown the others. So
    an input whose variance is far below that mean gets less, but only if the variance is the same
    from batch to batch: a rare input has a small variance too, until it next occurs.
    """
    (variances, bias), (earlier, _) = _variances(a, biased), _variances(before, biased)
    squares = linalg.diagonal(a)
    # Below its rounding error a variance may be a constant's, unless all inputs are like that. In
    # a single row they always are.
    rounding = linalg.ROUNDING * jnp.finfo(a.dtype).eps * squares
    resolved = variances > rounding
    steady = resolved & (abs(variances - earlier) * weight < earlier / 2)
    steady |= ~resolved.any(1, keepdims=True) & ~bias & (squares > 0) & (rows > 1)
    variances = jnp.maximum(variances, rounding)
    logs = linalg.ratio(jnp.log(jnp.where(steady, variances, 1)).sum(1), steady.sum(1), jnp.inf)
    # The bias must be free to undo what a step does to the inputs' means.
    shifts = jnp.sum(~bias * (linalg.ratio(squares, variances, 1.0) - 1), 1, keepdims=True)
    others = jnp.where(bias, squares / (1 + shifts), jnp.exp(logs)[:, None])
    scales = jnp.where(steady, variances, others)
    return jnp.minimum(linalg.ratio(DECADE * scales, squares.mean(1, keepdims=True), 1.0), 1)
