"""The damping: what is added to each factor's diagonal before it is inverted."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import checks, kernels, linalg
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv._matrices.layout import Place
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.stacks import Named, Stack, Stacks

# The least chosen damping of a factor, as a share of its mean eigenvalue. Directions far below the
# mean carry more noise than signal.
SHARE = 0.25
# Two quantities of one kind are of different scales if their ratio is beyond this one.
DECADE = 10
# A table's row is damped as if a batch looked it up this often. Newton's step would fit a rare row
# to its one example.
LOOKUPS = 8


class Evidence(NamedTuple):
    """What the chosen damping goes by, beside the factors.

    Attributes:
        before: The factors before the last batch was taken in.
        weight: The inverse of that batch's share in the average; infinite if there was none.
        scale: The step rule's multiplier of the damping.
        slope: The length of the gradient.
        rows: Each matrix's rows in a batch.
        part: How much of a whole batch that counts for.
        roles: Those of the parameters.
        penalty: The curvature that penalties give the entries of some parameters.
        outer: `Source.outer`.
        observed: `Source.observed`.
        loss: Its scale, or zero if that is not yet known. `None` damps all biases as any input.
    """

    before: dict[str, Kronecker]
    weight: Array
    scale: Any
    slope: Array
    rows: Array
    part: Any
    roles: Roles
    penalty: Named
    outer: Named
    observed: Named
    loss: Any = None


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
        trace_a, trace_g = stacks.traces(factors)
        inputs, outputs = stacks.shapes.T.astype(trace_a.dtype)
        mean_a, mean_g = trace_a / inputs, trace_g / outputs

        def split(damping: Array, mean_g: Array) -> tuple[Array, Array]:
            """Factored damping. A vector has no `A` of its own, so its `G` takes it all."""
            on_a, on_g = linalg.split_damping(mean_a, mean_g, damping)
            return jnp.where(stacks.is_vector, 0, on_a), jnp.where(stacks.is_vector, damping, on_g)

        def by_stack(a: Named, g: Array) -> dict[str, Kronecker]:
            return {k: Kronecker(a[k], x) for k, x in stacks.split(g).items()}

        if self.given is not None:
            damping = jnp.asarray(checks.at_step(self.given, count)) * 1.0
            on_a, on_g = split(damping, mean_g)
            return by_stack(stacks.split(on_a), on_g), damping
        means, sizes = mean_a * mean_g, inputs * outputs
        # A curvature so small beside the gradient could only make the direction overflow.
        known = means > jnp.finfo(means.dtype).eps ** 2 * evidence.slope
        # The eigenvalues of an average over `rows` scatter by `√(width / rows)` of their mean. An
        # average of parts of batches takes in more of them.
        scatter = jnp.sqrt(inputs * evidence.part / evidence.rows)
        share = jnp.where(stacks.is_vector, 1, jnp.maximum(scatter, SHARE))
        # In a part of a batch, an output layer's noise is held back by a shorter step instead. That
        # is alike in all directions, where damping slows the weak inputs and the light losses most.
        less = jnp.where(stacks.among(evidence.roles.linear), jnp.sqrt(evidence.part), 1)
        chosen = share * SHARE * evidence.scale * less * means
        if picks := evidence.roles.picks:
            # Each such entry is damped as a table's row is. The trace is all picks' curvature.
            counts = stacks.each(lambda _, x: picks.get(x.weight.name, np.inf))
            chosen = jnp.maximum(chosen, LOOKUPS * trace_a * trace_g / counts.astype(trace_g.dtype))
        penalty = jnp.zeros_like(chosen)
        if evidence.penalty:
            among = np.stack([stacks.among({name}) for name in evidence.penalty])
            each = jnp.stack(list(evidence.penalty.values())).astype(chosen.dtype)
            penalty = jnp.sum(each[:, None] * among, 0)
            chosen += penalty
        entries, trace, total = jnp.sum(sizes[None] * jnp.stack([known, means, chosen]), 1)
        # Where nothing is known of a block, the model's mean is the cautious guess. Where nothing
        # is known at all, the direction is the gradient's, with length 1.
        guess = linalg.ratio(trace, entries, evidence.slope)
        # Split by a vanishing `G`, the guess would swamp `A`, by which an output's change is told.
        on_a, on_g = split(jnp.where(known, chosen, guess), known * mean_g)
        tilt = jnp.where(stacks.is_vector, 1, jnp.sqrt(share / SHARE))
        on_inputs = _on_inputs(stacks, factors, evidence, on_a * tilt)
        if evidence.loss is not None:
            on_inputs = _toward_biases(stacks, on_inputs, evidence, trace)
        if evidence.penalty:
            # An input of small scale gets less damping, but its weights have the same penalty.
            least = stacks.split(linalg.ratio(penalty * ~stacks.is_vector, on_g / tilt))
            on_inputs = {k: jnp.maximum(x, least[k]) for k, x in on_inputs.items()}
        shifts = _by_output(stacks, factors, by_stack(on_inputs, on_g / tilt), evidence, penalty)
        return _with_outer(stacks, shifts, evidence), linalg.ratio(total, entries, guess)


def _with_outer(
    stacks: Stacks, shifts: dict[str, Kronecker], evidence: Evidence
) -> dict[str, Kronecker]:
    """`shifts`, with the `outer` curvature in place of a guess.

    It is one batch's and must serve for many steps, so it counts tenfold. A part of a batch takes
    shorter steps already, and needs less.
    """
    found = dict(shifts)
    for k, own in stacks.split(stacks.among(evidence.outer)).items():
        if own.any():
            members, a, g = stacks.stacks[k].members, shifts[k].a, shifts[k].g
            zeros = jnp.zeros(members[0].weight.shape[2], g.dtype)
            each = jnp.stack([evidence.outer.get(x.name, zeros).ravel() for x in members])
            each = (DECADE * jnp.sqrt(evidence.part) * each).astype(g.dtype)
            found[k] = Kronecker(a, jnp.where(each > 0, each, g))
    return found


def _by_output(
    stacks: Stacks,
    factors: dict[str, Kronecker],
    shifts: dict[str, Kronecker],
    evidence: Evidence,
    penalty: Array,
) -> dict[str, Kronecker]:
    """`shifts`, with less for a separate output whose curvature is steadily far below the others'.

    That of a target in large units is, if the loss divides it by its scale or its learned variance.
    It counts for each observation, so that a rare target is not taken for a large one.
    With a learned scale it may vary tenfold by batch, and still be steady.
    """
    found, rows, penalties = dict(shifts), stacks.split(evidence.rows), stacks.split(penalty)
    biases = evidence.roles.located.union(evidence.observed)
    scaled = stacks.each(lambda _, x: x.bias is not None and x.bias.name in biases)
    apart = (stacks.among(evidence.roles.separate) | scaled) & ~stacks.is_vector
    for k, own in stacks.split(apart).items():
        if own.any() and (width := factors[k].g.shape[1]) > 1:
            now, before = (linalg.diagonal(x[k].g) for x in (factors, evidence.before))
            rarity = _rarity(stacks.stacks[k], evidence.observed, now)
            moments = [(rarity * x, jnp.zeros_like(x)) for x in (now, before)]
            known = np.array(width), own & False, evidence.weight, rows[k]
            bounds = (1 / DECADE, DECADE) if stacks.split(scaled)[k][own].all() else ()
            share = _shares(moments[0], moments[1], *known, *bounds)
            if evidence.observed:
                share *= linalg.ratio((rarity * now).sum(1), now.sum(1), 1.0)[:, None]
            a, g = shifts[k].a, shifts[k].g
            least = linalg.ratio(penalties[k], a.min(1, keepdims=True))
            found[k] = Kronecker(a, jnp.where(own, jnp.clip(share * g, least, g), g))
    return found


def _rarity(stack: Stack, observed: Named, like: Array) -> Array | int:
    """`max f / f` for the share `f` of each output's losses that count, or 1 where none do."""
    if not observed:
        return 1

    def own(place: Place) -> Array:
        if place.bias is None or place.bias.name not in observed:
            return jnp.ones(place.weight.shape[::2])
        return place.bias.take(observed[place.bias.name])[:, 0]

    found = jnp.concatenate(list(map(own, stack.members))).astype(like.dtype)
    return linalg.ratio(found.max(1, keepdims=True), found, 1.0)


def _toward_biases(stacks: Stacks, on_inputs: Named, evidence: Evidence, trace: Array) -> Named:
    """In a part of a batch, lets an output layer's bias take a residual that all examples share.

    Its weights would take it with the noise of a few rows' inputs. Nothing corrects that while the
    gradient is far larger than the curvature accounts for, `‖g‖² ≫ loss · tr F`, as on counts far
    above the predicted rate. Then the weights are damped more, or unseen outputs would run ahead.
    Behind a rectifier, the bias would take all outputs below the bend.
    """
    slope, part = evidence.slope, evidence.part
    far = linalg.ratio(slope * linalg.ratio(slope, trace), evidence.loss).clip(1, 1 / part)
    heads = stacks.among(evidence.roles.linear - evidence.roles.rectified) & stacks.is_biased
    found = dict(on_inputs)
    for k, own in stacks.split(heads).items():
        if own.any():
            x = on_inputs[k]
            bias = np.arange(x.shape[1])[None] == x.shape[1] - 1
            found[k] = jnp.where(own, jnp.where(bias, part, far) ** 2 * x, x).astype(x.dtype)
    return found


def _on_inputs(
    stacks: Stacks, factors: dict[str, Kronecker], evidence: Evidence, shift: Array
) -> Named:
    """What to add to the diagonal of each `A`: `shift`, or less for inputs of small scale."""
    shifts, names = stacks.split(shift), [k for k in stacks.stacks if k not in stacks.vectors]
    numbers = stacks.split(np.arange(len(shift)))
    dense = {k for k in names if factors[k].a.ndim == 3 and not linalg.is_blocked(factors[k].a)}
    biased = stacks.is_biased & stacks.each(lambda stack, _: stack.members[0].name in dense)
    squares = [linalg.diagonal(factors[k].a) for k in names]

    def moments(factors: dict[str, Kronecker], group: list[str]) -> tuple[Array, Array]:
        """The diagonals, and the last rows."""
        own = [linalg.diagonal(factors[k].a) for k in group]
        last = [factors[k].a[:, -1] if k in dense else x for k, x in zip(group, own, strict=True)]
        return kernels.together(own), kernels.together(last)

    for members in kernels.groups(squares, 1, 2**18):
        group = [names[i] for i in members]
        which = np.concatenate([numbers[k] for k in group])
        rows, now = evidence.rows[which], moments(factors, group)
        known = now, moments(evidence.before, group), stacks.shapes[which, 0], biased[which]
        shares = _shares(*known, evidence.weight, rows)
        least = LOOKUPS * stacks.among(evidence.roles.tables)[which] / rows
        found = jnp.maximum(shift[which] * shares, least)
        shifts.update(zip(group, kernels.apart(found, [squares[i] for i in members]), strict=True))
    return shifts


def _shares(
    now: tuple,
    before: tuple,
    widths: np.ndarray,
    biased: np.ndarray,
    weight: Array,
    rows: Array,
    least: float = 1 / 2,
    most: float = 3 / 2,
) -> Array:
    """The share of its factor's damping that each input gets, from `A`'s diagonal and last row.

    One input with a large scale or shift sets the mean eigenvalue, and would drown the others. So
    an input whose variance is far below that mean gets less, but only if the variance is the same
    from batch to batch: a rare input has a small variance too, until it next occurs. So a new
    batch's must be between `least` and `most` times the running one.

    Separate outputs are treated alike, by `G`'s diagonal, with no means and no bias.
    """
    squares = now[0]
    last = biased & (jnp.arange(squares.shape[1])[None] == widths - 1)

    def about_bias(squares: Array, means: Array) -> Array:
        """The variance of each input about what a bias absorbs."""
        ones = jnp.where(last, squares, 0).sum(1, keepdims=True)
        return squares - linalg.ratio(means**2, ones)

    variances, earlier, bias = about_bias(*now), about_bias(*before), last & (squares > 0)
    # Below its rounding error a variance may be a constant's, unless all inputs are like that. In
    # a single row they always are.
    rounding = linalg.ROUNDING * jnp.finfo(squares.dtype).eps * squares
    # A constant's may pass that by chance, which is costly only if the input is small too.
    faint = DECADE * squares < squares.sum(1, keepdims=True) / widths
    resolved = variances > jnp.where(faint, DECADE**2, 1) * rounding
    change = (variances - earlier) * weight
    steady = resolved & (jnp.maximum(change / (most - 1), change / (least - 1)) < earlier)
    steady |= ~resolved.any(1, keepdims=True) & ~bias & (squares > 0) & (rows > 1)
    # A few rows agree by chance.
    steady &= weight * rows > DECADE / 2
    variances = jnp.maximum(variances, rounding)
    logs = jnp.log(jnp.where(steady, variances, 1))
    # The bias must be free to undo what a step does to the inputs' means.
    shifts = ~bias * (linalg.ratio(squares, variances, 1.0) - 1)
    logs, count, shifts, trace = jnp.stack([logs, steady, shifts, squares]).sum(2, keepdims=True)
    others = jnp.where(bias, squares / (1 + shifts), jnp.exp(linalg.ratio(logs, count, jnp.inf)))
    scales = jnp.where(steady, variances, others)
    return jnp.minimum(linalg.ratio(DECADE * scales, trace / widths, 1.0), 1)
