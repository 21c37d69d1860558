"""One batch's quadratic model, in the coordinates of its metric, and the path of a step from it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import replicas, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.sharding import replicated, typed_like
from jaxcurv._estimation import modes
from jaxcurv._estimation.rows import RowSource
from jaxcurv._matrices.gradients import MAX_DENSE_ROWS
from jaxcurv._operators.matvecs import gauss_newton_product
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv.optim.inputs import Named
from jaxcurv.optim.natural_gradient.gradient import Chain
from jaxcurv.optim.natural_gradient.iterative import MatrixFree
from jaxcurv.optim.natural_gradient.metric import Metric
from jaxcurv.optim.natural_gradient.parts import Part, are_best_packed, gauss_newton
from jaxcurv.optim.natural_gradient.systems import (
    BatchSpace,
    Gradient,
    ParameterSpace,
    System,
    dot,
    dots,
)
from jaxcurv.optim.objective import Objective

# The longest bend that is taken, as a share of the straight step; and that at the least damping.
MOST_BEND, FLOORED_BEND = 0.5, 0.05


class Limits(NamedTuple):
    """`natural_gradient`'s options of these names."""

    damping: Any
    max_size: int
    max_iterations: int


class Direction(NamedTuple):
    """What is known of the new direction `φ`, the last step's direction `ψ` and the gradient `g`.

    Attributes:
        slope: `gᵀφ`.
        size: `φᵀ(G + λI)φ`.
        last_slope: `gᵀψ`, which is negative if the last step went too far for this batch.
        last_size: `ψᵀ(G + λI)ψ`.
        flat: Whether the damping decides most of `φ`, and may have magnified rounding errors.
        exact: The metric's strength, which is 1 where the residuals are too small to be noise.
    """

    slope: Array
    size: Array
    last_slope: Array
    last_size: Array
    flat: Array
    exact: Any


@dataclasses.dataclass(frozen=True)
class Local:
    """The `system` is in the coordinates of the `metric`, if there is one."""

    objective: Objective
    sources: list[RowSource]
    metric: Metric | None
    system: System
    gradient: Gradient
    chain: Chain
    bends: bool

    @classmethod
    def of(
        cls, objective: Objective, grads: Array, own: Array, limits: Limits, measured: bool
    ) -> "Local":
        """For the gradient `grads`, which is `own` unless something was done to it.

        Unless it is `measured`, and the damping chosen, the metric is the plain one.
        """
        axis_name, marks = objective.options.axis_name, objective.marks
        count, width = replicas.replica_count(axis_name), grads.size
        height = count * objective.height
        if height < width and isinstance(limits.damping, int | float) and limits.damping == 0:
            raise ValueError(
                f"damping=0, but {height:,} outputs cannot determine {width:,} parameters, so the "
                "matrix has no inverse. Pass a positive damping, or leave it to be chosen."
            )
        passes = [mark.outputs_per_example for mark in marks]
        sources = objective.sources() if min(max(passes), width) <= modes.MAX_EXACT_PASSES else []
        held = [x.held for x in sources] or [MAX_DENSE_ROWS]
        at_once = [x.held if x.by_columns else x.held // x.count for x in sources] or held
        by_parameters = (
            width <= min(height, limits.max_size) and max(at_once) <= MAX_DENSE_ROWS // 2
        )
        measured &= limits.damping is None
        holds = sum(held) <= MAX_DENSE_ROWS // 2 and (measured or not by_parameters)
        parts = [Part.of(x, axis_name) for x in sources if holds]
        by_rows = bool(parts) and height <= limits.max_size and not by_parameters
        gradient, chain = _gradient(objective, parts if by_rows else [], grads, own)
        metric, squares = None, all(mark.loss.variance for mark in marks)
        if measured and parts:
            # What a chain adds is taken for weight decay, whose curvature the damping stands for.
            misfit = total(jnp.sum(x.residuals**2) for x in parts) if squares else None
            params, misfit = replicas.pmean((objective.values, misfit), axis_name)
            measure = replicated(functools.partial(Metric.of, axis_name=axis_name))
            metric = measure([x.rows for x in parts], params, chain.curvature, misfit)
            parts = [x._replace(rows=replicated(Metric.rows)(metric, x.rows)) for x in parts]
        system: System
        if by_parameters:
            matrix = gauss_newton(sources, [x.rows for x in parts], axis_name)
            system = ParameterSpace(matrix, limits.damping is None)
        elif by_rows:
            parts = list(map(replicated(Part.packed), parts)) if are_best_packed(parts) else parts
            system = replicated(lambda parts: BatchSpace.of(parts, axis_name))(parts)
        else:
            system = _matrix_free(objective, parts, metric, limits, height)
        bends = measured and squares and bool(sources)
        return cls(objective, sources, metric, system, gradient, chain, bends)

    def least_damping(self, magnitude: Array) -> Array:
        """The system's. A metric evens out the kernel's eigenvalues, so that less will do."""
        share = 1 - 0.8 * self.metric.strength if self.metric else 1
        return share * self.system.least_damping(magnitude)

    def whiten(self, v: Array) -> Array:
        """`M^-½ v`."""
        return replicated(Metric.whiten)(self.metric, v) if self.metric else v

    def path(
        self, last: Array, damping: Array, floored: Array, mu: Array, decay: Array | None
    ) -> tuple["Path", Direction]:
        """That along `φ = (G + D + λM)⁻¹ (g + λμMψ)`, whose size is NaN if rounding has spoilt it.

        `D` is the penalties' curvature `decay`. Where only a multiple of the identity can be added,
        that is its largest entry, and the other parameters count the surplus as damping.
        """
        system, (whole, scale, rest, _) = self.system, self.gradient
        before = replicated(Metric.colour)(self.metric, last) if self.metric else last
        carried = mu * before
        if decay is not None and isinstance(system, ParameterSpace):
            system = dataclasses.replace(system, matrix=system.matrix + jnp.diag(decay))
        elif decay is not None:
            damping += decay.max()
            carried *= 1 - decay / damping
        system = system.damped(damping)
        whitened = system.solve(carried, Gradient(self.whiten(whole), scale, self.whiten(rest)))
        direction = self.whiten(whitened)
        slope, last_slope, kept, length = dots(
            (whole, direction), (whole, last), (carried, whitened), (whitened, whitened)
        )
        curved = system.curvature(whitened)
        size, by_rows = curved + damping * length, isinstance(system, BatchSpace)
        # The exact solution has `size = slope + λ · kept`.
        size = jnp.where(by_rows & (size > 10 * (abs(slope) + damping * abs(kept))), jnp.nan, size)
        last_size = system.curvature(before) + damping * dot(before, before)
        flat = (not by_rows) & (2 * curved < slope)
        strength = self.metric.strength if self.metric else 0
        found = Direction(slope, size, last_slope, last_size, flat, strength)
        direction, whitened = (jnp.where(jnp.isfinite(size), x, 0) for x in (direction, whitened))
        local = dataclasses.replace(self, system=system)
        return Path(local, direction, whitened, last, floored), found


@dataclasses.dataclass(frozen=True)
class Path:
    """The batch's loss along the `direction` `φ`, which is `whitened` in the metric's coordinates.

    It is `floored` if the damping is the least that rounding allows.
    """

    local: Local
    direction: Array
    whitened: Array
    last: Array
    floored: Array

    def losses(self, full: Array, trials: Array) -> tuple[Array, Array]:
        """Those after each trial `(s, b, c)`, and the bend `a` of the step `-full · φ`.

        A trial is the step `bψ - s · full · φ + s² a`, with the parameters moved by `c` units in
        their last place.
        """
        objective, straight = self.local.objective, -full * self.direction
        given = {k: trees.named_leaves(objective.whole)[k] for k in objective.names}
        weights = objective.ravel(given)
        places = objective.ravel({k: jnp.finfo(x.dtype).eps * x for k, x in given.items()})

        def attempt(bend: Array, trial: Array) -> tuple[Array, Array]:
            share, back, jitter, first = trial
            step = share * straight + back * self.last + jitter * places + share**2 * bend
            loss, outputs = objective.at(weights + step)
            if self.local.bends:
                bend = lax.cond(first > 0, lambda: self._bend(full, outputs), lambda: bend)
            return bend, self.local.chain.objective(loss, step)

        # One loop compiles the model once. Its first round goes straight, to see the path bend.
        first = [[1, 0, 0, 1]] * self.local.bends
        trials = jnp.vstack([*jnp.array(first, trials.dtype), jnp.pad(trials, [(0, 0), (0, 1)])])
        bend, losses = lax.scan(attempt, 0 * straight, trials)
        return losses[len(first) :], bend

    def _bend(self, full: Array, outputs: list[Array]) -> Array:
        """What takes the outputs after the straight step to where the linear model has them.

        This is geodesic acceleration (Transtrum and Sethna, 2012), with the outputs' second
        derivative from their values at the step's end.
        """
        local, straight = self.local, -full * self.whitened
        objective, zeros = local.objective, 0 * straight
        pairs = list(zip(local.sources, outputs, strict=True))
        changes = [x.along_seeds(y - x.passes.outputs[0]) for x, y in pairs]
        whole = zeros
        if not isinstance(local.system, BatchSpace):
            each = (_pulled_back(x, y) for x, y in zip(local.sources, changes, strict=True))
            found = total(map(objective.ravel, each))
            whole = local.whiten(replicas.pmean(found, objective.options.axis_name))
        fitted = local.system.solve(straight, Gradient(whole, jnp.ones_like(full), zeros, changes))
        bend = straight - fitted
        # A long bend is no longer of the second order. At the least damping it is mostly along
        # directions that the batch does not determine, and harms sooner.
        most = jnp.where(self.floored, FLOORED_BEND, MOST_BEND)
        bent, length = dots((bend, bend), (straight, straight))
        return local.whiten(jnp.where(bent < most**2 * length, bend, 0))


def _pulled_back(source: RowSource, u: Array) -> Named:
    """`Rᵀu`."""
    (outputs,) = source.passes.outputs
    seed = jax.vjp(source.along_seeds, outputs.astype(u.dtype))[1](u)[0]
    return source.passes.pull_back([typed_like(seed, outputs)])[0]


def _gradient(
    objective: Objective, parts: list[Part], grads: Array, own: Array
) -> tuple[Gradient, Chain]:
    """`grads`, with all that `loss_fn` gives it computed again at full precision.

    Given the `parts`, that of squares and scores is kept apart, as `Rᵀρ`.
    """
    axis_name, zeros = objective.options.axis_name, jnp.zeros_like(grads)
    if parts:
        others, splits = objective.beside_residuals()
        rest = zeros if others is None else others
        rows = replicated(lambda parts: BatchSpace.of(parts, axis_name, with_kernel=False))(parts)
        # Centred rows have no mean. If the residuals have one, `grads` stands as it is.
        splits = rows.is_centred() & splits
        exact = rest + rows.gradient().astype(rest.dtype)
        exact, rest = (jnp.where(splits, x, own) for x in (exact, rest))
    else:
        exact = rest = objective.gradient()
        splits = jnp.array(True)
    chain = Chain.of(
        grads, own, exact, replicas.pmean(objective.ravel(objective.values), axis_name)
    )
    whole, rest = (chain.added + chain.scale * x for x in (exact, rest))
    return Gradient(whole, chain.scale * splits, rest), chain


def _matrix_free(
    objective: Objective, parts: list, metric: Metric | None, limits: Limits, height: int
) -> System:
    axis_name, marks = objective.options.axis_name, objective.marks
    plain: Callable = channels_last(
        gauss_newton_product(objective.options, objective.model, objective.names, None)
    )

    def product(v: Array) -> Array:
        whiten = functools.partial(replicated(Metric.whiten), metric) if metric else lambda x: x
        return whiten(objective.ravel(plain(objective.unravel(whiten(v)))))

    eps = min(objective.eps, float(jnp.finfo(jnp.float32).eps))
    # A block has up to one example more than its share of each loss.
    passes = sum(mark.outputs_per_example for mark in marks)
    room = limits.max_size - replicas.replica_count(axis_name) * passes
    sweeps = room > 0 and all(x.loss.residual and not x.loss.centered for x in marks)
    system = MatrixFree(product, tolerance=eps ** (2 / 3), iterations=limits.max_iterations)
    if not (sweeps and parts):
        return system
    blocks = math.ceil(height / room)
    return dataclasses.replace(system, parts=parts, blocks=blocks, axis_name=axis_name)
