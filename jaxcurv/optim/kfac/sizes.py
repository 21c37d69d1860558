"""Evaluates a batch's loss before and after a step, and its *size*, which scales the bounds.

A constant changes no gradient, so it must change no step. The size is therefore the sum of the
terms in their usual forms, which are zero at best: for counts the deviance, and for a normal
`χ² = Σ w r² e⁻ᵛ / 2`. Where a term is of no known kind, it is the loss's own magnitude.
Unrecognised losses may cancel, as a policy's do, so it is at least their `Σ |w ℓ|`.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import linalg, replicas
from jaxcurv._tracing.channels_last import channels_last
from jaxcurv._tracing.families import GAUSSIAN, UNRECOGNISED
from jaxcurv._tracing.marks import Loss
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac.damping import DECADE
from jaxcurv.optim.kfac.saturation import even_odds
from jaxcurv.optim.kfac.stacks import Named


class Sizes(NamedTuple):
    """What is known of a step on its batch, averaged over the replicas.

    Attributes:
        losses: Those before and after the step.
        compared: Their sizes, or the losses themselves if a learned variance differs by example.
        even_odds: `saturation.even_odds`.
        plain: The size before the step of the terms with no learned variance.
        chi_square: That of those with one, at least `unit`.
        unit: What those count for at the start: ten times their weights' sum. A learned variance
            keeps `χ²` at half of that sum, however much is left to gain.
    """

    losses: Array
    compared: Iterable[Array]
    even_odds: Array
    plain: Array
    chi_square: Any = 0
    unit: Any = 0


def sizes(
    model: Model,
    learned: tuple[int, ...],
    step: Named,
    axes: replicas.AxisName,
    outer: bool = False,
) -> Sizes:
    """Those around `step`, from a loop that compiles one pass. Marks `learned` have a variance.

    With `outer` parameters, penalties such as `log σ` have no usual form, and are left out.
    """
    old, weights = model.param_values, model.weights(axes)
    new = old | {k: (old[k] + x).astype(old[k].dtype) for k, x in step.items()}

    @channels_last
    def sums(params: Named) -> Named:
        loss, outputs, targets = model.evaluated(params)
        found: dict[str, Any] = {"loss": loss} | _normal(learned, outputs, weights)
        if _is_known(model):
            targets = model.with_labels(targets, axes)
            marks = sum(
                abs(_sum(weights[i], _excess(mark.loss, outputs[i], *targets[i])))
                for i, mark in enumerate(model.marks)
                if i not in learned
            )
            found["plain"] = marks if outer else marks + _penalty(model, params)
        if own := [i for i, mark in enumerate(model.marks) if mark.loss is UNRECOGNISED]:
            found["least"] = sum(_sum(weights[i], abs(outputs[i][..., 0])) for i in own)
        return found

    found = lax.scan(lambda x, _: (new, sums(x)), old, length=2)[1]
    dtype = linalg.statistics_dtype(found["loss"].dtype)
    x = lax.stop_gradient(replicas.pmean(jax.tree.map(lambda x: x.astype(dtype), found), axes))
    losses, odds = x["loss"], replicas.pmean(even_odds(model.marks, weights), axes)
    precision = jnp.finfo(found["loss"].dtype).eps ** 0.5
    if not learned:
        own, other = size = x.get("plain", losses)
        if any(mark.loss.saturates for mark in model.marks):
            # Beyond its guard, as in `log(p + 1e-7)`, a loss has no slope to tell its labels by.
            fall = losses[0] - losses[1] - precision * abs(losses[1])
            own = jnp.where(fall > 0, jnp.maximum(own, other + fall), own)
        return Sizes(losses, (own, other), odds, _at_least(abs(size[0]), x))
    # The rest is a difference, of which `χ²` may leave only rounding error.
    rounding = precision * abs(x["normal"])
    plain = x.get("plain", (abs(losses - x["normal"]) - rounding).clip(0))
    chi_square, unit = x["chi_square"][0], DECADE * abs(x["weight"][0])
    # Held at a variance that all examples share, the loss is one of squares. So is one whose
    # means are far too large: a variance that explains them would hide that.
    held = plain + chi_square * linalg.ratio(x["squares"], x["squares"][0])
    compared = jnp.where((x["uneven"][0] == 0) | (held[0] > DECADE * held[1]), held, losses)
    return Sizes(
        losses, compared, odds, _at_least(plain[0], x), jnp.maximum(chi_square, unit), unit
    )


def _at_least(size: Array, sums: Named) -> Array:
    return jnp.maximum(size, sums["least"][0]) if "least" in sums else size


def _is_known(model: Model) -> bool:
    """Whether each term is a penalty, or a mark with a usual form."""
    return all(x.loss.value for x in model.marks) and all(x.penalty for x in model.unmarked)


def _sum(weights: Array, values: Array) -> Array:
    return jnp.sum(weights * values, where=weights != 0)


def _excess(loss: Loss, outputs: Array, *targets: Array) -> Array:
    """A `loss` in its usual form."""
    form = loss.excess or loss.value
    assert form is not None
    return form(outputs.astype(linalg.statistics_dtype(outputs.dtype)), *targets)


def _penalty(model: Model, params: Named) -> Any:
    """That of the penalties that are no marks. It is unknown if the loss divides by one."""
    if not (terms := model.unmarked):
        return 0
    found = abs(model.alone(terms)(params) - model.alone([])(params))
    return found if all(x.scale is not None for x in terms) else jnp.nan_to_num(found)


def _normal(learned: tuple[int, ...], outputs: list[Array], weights: list[Array]) -> Named:
    """Weighted sums over the marks with a `learned` variance."""
    assert GAUSSIAN.value is not None
    found: dict[str, Any] = {}
    for i in learned:
        z, w = outputs[i].astype(linalg.statistics_dtype(outputs[i].dtype)), weights[i]
        parts = {
            "normal": GAUSSIAN.value(z),
            "chi_square": _excess(GAUSSIAN, z),
            "squares": z[..., 0] ** 2,
            "uneven": z[..., 1] != z[..., 1].max(where=w != 0, initial=-jnp.inf),
            "weight": jnp.ones_like(w),
        }
        found = {k: found.get(k, 0) + _sum(w, x) for k, x in parts.items()}
    return found
