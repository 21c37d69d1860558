"""What a trial reads off a normal likelihood whose log variance `v` is learned.

Its value shifts with the targets' units and can pass through zero, so it is no measure of the
loss's size. Its term `χ² = Σ w r² e⁻ᵛ / 2` is, and the mean's curvature `e⁻ᵛ` changes with it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcurv._core import replicas
from jaxcurv._tracing import views
from jaxcurv._tracing.families import GAUSSIAN
from jaxcurv._tracing.graph import Node, Op, before, has_derivative, needed
from jaxcurv._tracing.model import Model
from jaxcurv.optim.kfac.stacks import Named

# A fitted variance keeps `χ²` at half of its weights' sum, however much is left to gain. So it
# counts as this many times that sum at the start, and as no less later.
NATS = 3
_BETWEEN = {"add", "mul", "square", "integer_pow", "sqrt", *views.RULES}


class Sizes(NamedTuple):
    """The parts of a loss's size.

    Attributes:
        others: The magnitude of the terms with no learned variance.
        chi_square: That of those with one, at least `unit`.
        unit: What those count for at the start.
        compared: The losses before and after the step. If all share one variance, they are held at
            it and count as `χ²`, so that their ratio is that of squares.
    """

    others: Array
    chi_square: Any
    unit: Any
    compared: Array


def sizes(
    model: Model, learned: tuple[int, ...], step: Named, losses: Array, axis_name: replicas.AxisName
) -> Sizes:
    """Those of the `losses` before and after `step`, where the marks `learned` have a variance."""
    if not learned:
        return Sizes(abs(losses[0]), 0, 0, losses)
    params, weights = model.param_values, model.weights(axis_name)
    moved = params | {k: (params[k] + x).astype(params[k].dtype) for k, x in step.items()}
    (old, _), (new, _) = model.outputs(params), model.outputs(moved)
    assert GAUSSIAN.value is not None
    sums = []
    for i in learned:
        w, z = weights[i].astype(losses.dtype), jnp.stack([old[i], new[i]]).astype(losses.dtype)
        r, v, live = z[..., 0], z[..., 1], w != 0
        uneven = v[0] != v[0].max(where=live, initial=-jnp.inf)
        parts = [*GAUSSIAN.value(z), *(r**2 * jnp.exp(-v[:1]) / 2), uneven, live]
        sums.append(jnp.stack([jnp.sum(w * x, where=live) for x in parts]))
    totals = lax.stop_gradient(replicas.pmean(sum(sums), axis_name))
    values, chi_squares, (uneven, weight) = jnp.split(totals, [2, 4])
    # The rest is a difference, of which `χ²` may leave only rounding error.
    rounding = max(jnp.finfo(old[i].dtype).eps for i in learned) ** 0.5 * abs(values)
    others, unit = (abs(losses - values) - rounding).clip(0), NATS * abs(weight)
    return Sizes(
        others=others[0],
        chi_square=jnp.maximum(chi_squares[0], unit),
        unit=unit,
        compared=jnp.where(uneven == 0, others + chi_squares, losses),
    )


def learned(model: Model, trained: Collection[str]) -> tuple[int, ...]:
    """The numbers of the marks whose log variance depends on a `trained` parameter."""
    params, found = {model.params[name] for name in trained}, _log_variances(model)
    return tuple(i for i, v in found.items() if params & needed([v], has_derivative))


def cancelling(model: Model) -> set[Op]:
    """The operations of `log(exp(s)²)` and the like, by which a log variance is affine in `s`.

    The deviation may have a constant floor. A softplus is left out: in large units it is a ReLU,
    and an output layer's long steps would take some deviations to zero.
    """
    params, found = set(model.params.values()), set()
    behind = needed(_log_variances(model).values(), lambda x: bool(x.op and x.op.name in _BETWEEN))
    for log in (x.op for x in behind if isinstance(x, Node) and x.op and x.op.name == "log"):
        chain = [log]
        while chain[-1] is log or chain[-1].name in _BETWEEN:
            moving = [x for x in chain[-1].inputs if params & needed([x])]
            if len(set(moving)) != 1 or moving[0].op is None:
                break
            chain.append(moving[0].op)
        found |= {*chain} if chain[-1].name == "exp" else set()
    return found


def _log_variances(model: Model) -> dict[int, Node]:
    """By the number of its mark, where each is stacked after the residual."""
    marks = ((i, x) for i, x in enumerate(model.marks) if x.loss is GAUSSIAN)
    stacks = ((i, before(x.emit.inputs[0], "transpose").op) for i, x in marks)
    return {i: op.inputs[-1] for i, op in stacks if op}
