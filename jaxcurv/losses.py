"""Losses that mark where the back-propagation of curvature starts.

Squares, cross-entropies, and Huber's and Poisson's losses are recognised without them. Marks choose
among terms, and serve what cannot be recognised.

Those that optax has keep its signatures, values and gradients. None is reduced: take their mean,
sum, masked or weighted sum as you like. Outside jaxcurv's transforms they are ordinary functions.

>>> import jax.numpy as jnp, jaxcurv
>>> jaxcurv.losses.squared_error(jnp.array([1.0, 3.0]), jnp.array([0.0, 1.0]))
Array([1., 4.], dtype=float32)
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcurv._core import checks, linalg, trees
from jaxcurv._tracing import families
from jaxcurv._tracing.families import Axis
from jaxcurv._tracing.marks import Loss, Noise, Root, mark

__all__ = [
    "convex",
    "gaussian_negative_log_likelihood",
    "l2_loss",
    "score_function",
    "sigmoid_binary_cross_entropy",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
]

_REDUCTIONS: dict[str, Callable] = {"sum": jnp.sum, "mean": jnp.mean, "none": lambda x: x}


def identity_loss(x: ArrayLike, reduction: str | int = "none") -> Array:
    """Marks `x` as per-example losses of any kind, and returns it, its sum or its mean.

    It has no distribution, so it serves `mode="empirical"` only.

    Args:
        x: Floating-point losses, with the examples on the leading axis.
        reduction: "sum", "mean" or "none" in any letter case, or 0, 1 or 2 for them.

    >>> import jax.numpy as jnp, jaxcurv
    >>> jaxcurv.identity_loss(jnp.array([1.0, 3.0]), "mean")
    Array(2., dtype=float32)
    """
    name = reduction.lower() if isinstance(reduction, str) else None
    if isinstance(reduction, int | np.integer) and not isinstance(reduction, bool):
        name = dict(enumerate(_REDUCTIONS)).get(int(reduction))
    if name not in _REDUCTIONS:
        raise TypeError(
            f'reduction={reduction!r} is not known. Use "sum", "mean" or "none", or 0, 1 or 2.'
        )
    is_number = trees.is_array(x) or isinstance(x, int | float | complex)
    if not is_number or not jnp.issubdtype(jnp.result_type(x), jnp.floating):
        found = jnp.result_type(x) if is_number else type(x).__name__
        raise TypeError(f"x must be a floating-point array, not {found}. Convert it to one.")
    x = jnp.asarray(x)
    return _REDUCTIONS[name](mark(families.IDENTITY, x, x[..., None]))


def _allowed_logits(
    logits: ArrayLike, shape: tuple[int, ...], axis: Axis | None, where: ArrayLike | None
) -> tuple[Array, Array]:
    """Logits with the classes last and `-inf` outside `where`, and that mask."""
    logits = families.classes_last(logits, shape, axis)
    if where is None:
        return logits, jnp.ones(logits.shape, bool)
    if jnp.ndim(where) != len(shape) and axis is not None:
        where = jnp.expand_dims(where, axis)
    allowed = families.classes_last(where, shape, axis).astype(bool)
    return families.masked(logits, allowed), allowed


def _misaligned(values: Array, logits: Any, labels: Any, axis: Any, where: Any) -> Array:
    """optax's loss where `axis` is one axis of the logits, and another of labels of higher rank.

    A loss then adds up terms of several softmaxes, so each term is marked as a loss of its own.
    """
    shape, own = jnp.broadcast_shapes(jnp.shape(logits), jnp.shape(labels)), jnp.shape(logits)
    classes = tuple(range(len(own))) if axis is None else tuple(np.atleast_1d(axis) % len(own))
    rows, allowed = _allowed_logits(logits, own, classes, where)
    sizes = [n if i in classes else 1 for i, n in enumerate(own)]
    which = (
        np.arange(rows.shape[-1]).reshape([own[i] for i in classes]).transpose(np.argsort(classes))
    )
    others = [1 if i in classes else n for i, n in enumerate(own)]
    rows, allowed = (
        jnp.broadcast_to(x.reshape(*others, -1), (*shape, x.shape[-1])) for x in (rows, allowed)
    )
    chosen = jax.nn.one_hot(
        np.broadcast_to(which.reshape(sizes), shape), rows.shape[-1], dtype=bool
    )
    targets = jnp.where(chosen & allowed, jnp.broadcast_to(labels, shape)[..., None], 0.0)
    return softmax_cross_entropy(rows, targets, where=allowed).sum(axis).astype(values.dtype)


def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis | None = -1, where: ArrayLike | None = None
) -> Array:
    """`-Σ labels · log softmax(logits)` over `axis`, and over the classes that `where` allows.

    Labels that sum to `m` scale the curvature by `m`, so a row of zeros has none.
    """
    values = optax.softmax_cross_entropy(logits, labels, axis, where)
    shape = jnp.broadcast_shapes(jnp.shape(logits), jnp.shape(labels))
    if jnp.ndim(logits) < len(shape) and (axis is None or np.max(axis) >= 0):
        return _misaligned(values, logits, labels, axis, where)
    if where is not None and jnp.ndim(where) != jnp.ndim(logits) and axis is not None:
        where = jnp.expand_dims(where, axis)
    where = None if where is None else jnp.broadcast_to(where, shape)
    logits, allowed = _allowed_logits(logits, shape, axis, where)
    dtype = jnp.promote_types(logits.dtype, jnp.float32)
    labels = jnp.where(allowed, families.classes_last(labels, shape, axis).astype(dtype), 0)
    return mark(
        families.SOFT_LABELS, jnp.asarray(values), logits, labels, labels.sum(-1, keepdims=True)
    )


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`-log softmax(logits)[labels]`, with the classes that `where` allows along `axis`."""
    values = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis, where)
    logits, allowed = _allowed_logits(logits, jnp.shape(logits), axis, where)
    logits = jnp.broadcast_to(logits, (*values.shape, logits.shape[-1]))
    mass = jnp.broadcast_to(allowed.any(-1), values.shape)[..., None].astype(logits.dtype)
    return mark(
        families.INTEGER_LABELS, values, logits, jnp.broadcast_to(labels, values.shape), mass
    )


def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-labels · log σ(logits) - (1 - labels) · log σ(-logits)`, element by element."""
    values = optax.sigmoid_binary_cross_entropy(logits, labels)
    return mark(
        families.BERNOULLI,
        values,
        *(jnp.broadcast_to(x, values.shape)[..., None] for x in (logits, labels)),
    )


def _residual(predictions: ArrayLike, targets: ArrayLike | None) -> Array:
    # Marking the residual keeps the curvature right when the targets have parameters too.
    return jnp.asarray(predictions) if targets is None else jnp.subtract(predictions, targets)


def _mark_squares(loss: Loss, real: Callable, predictions: Any, targets: Any) -> Array:
    if any(map(jnp.iscomplexobj, jax.tree.leaves((predictions, targets)))):
        values = real(jnp.real(predictions), None if targets is None else jnp.real(targets))
        values += real(jnp.imag(predictions), None if targets is None else jnp.imag(targets))
    else:
        values = jnp.asarray(real(predictions, targets))
    residual = _residual(predictions, targets)
    return mark(loss, values, families.real_parts(jnp.broadcast_to(residual, values.shape)))


def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`|predictions - targets|²`, element by element: a Gaussian of variance ½."""
    return _mark_squares(families.SQUARED_ERROR, optax.squared_error, predictions, targets)


def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> Array:
    """`|predictions - targets|² / 2`, element by element: a Gaussian of variance 1."""
    return _mark_squares(families.L2, optax.l2_loss, predictions, targets)


def gaussian_negative_log_likelihood(
    mean: ArrayLike, targets: ArrayLike, log_variance: ArrayLike
) -> Array:
    """`-log N(targets; mean, exp(log_variance))`, element by element.

    `log_variance` is learned, and is broadcast to the shape of `mean`. The loss is convex only in
    the Gaussian's natural parameters, so the Gauss-Newton modes take its Hessian there, where it
    equals the Fisher.
    """
    checks.shape("targets", targets, jnp.shape(mean), "The latter is mean's. Make them equal.")
    residual = _residual(mean, targets)
    log_variance = jnp.zeros_like(residual) + jnp.broadcast_to(log_variance, residual.shape)
    values = (residual**2 * jnp.exp(-log_variance) + log_variance + math.log(2 * math.pi)) / 2
    return mark(families.GAUSSIAN, values, jnp.stack([residual, log_variance], -1))


# Told by its identity from a zero that the user has passed.
_NO_BASELINE = float(np.zeros(()))


@jax.custom_jvp
def _scored(log_density: Array, value: Array, advantage: Array) -> Array:
    return value


@_scored.defjvp
def _scored_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _scored(*primals), jnp.real(jnp.conj(primals[2]) * tangents[0])


def score_function(
    log_density: ArrayLike,
    cost: ArrayLike,
    baseline: ArrayLike = _NO_BASELINE,
    *,
    centered: bool = False,
) -> Array:
    """Marks samples that were drawn from the model: a policy's actions, a wave function's walkers.

    Element by element, the value is `cost` and the gradient `(cost - baseline) · ∇log_density`
    (REINFORCE; Williams, 1992). In every mode the curvature is `∇log_density ∇log_densityᵀ`,
    whatever the cost's sign or size. With complex arguments and real parameters, all three are the
    real parts, with the cost and the first factor conjugated.

    Args:
        log_density: That of each sample under the model. For a wave function it is `2 log ψ`.
        cost: What to minimise, such as a negated return or a local energy. It is held constant.
        baseline: Also held constant. The mean cost is a good one.
        centered: For a density that is not normalised. Operators and `natural_gradient` then take
            the weighted mean of `∇log_density` off the curvature. `kfac` leaves enough of it to
            damp its steps, and `fisher_estimator` leaves it all. The gradient is centred by passing
            the mean cost as `baseline`.

    >>> import jax, jax.numpy as jnp, jaxcurv
    >>> def loss_fn(logits):
    ...     return jaxcurv.losses.score_function(jax.nn.log_softmax(logits)[0], cost=-3.0)
    >>> jax.value_and_grad(loss_fn)(jnp.zeros(2))
    (Array(-3., dtype=float32), Array([-1.5,  1.5], dtype=float32))
    """
    if centered and baseline is _NO_BASELINE:
        raise TypeError(
            "centered=True has no baseline, so the gradient is wrong unless the mean cost is zero. "
            "Pass baseline=cost.mean(), or baseline=0.0 if you have subtracted it."
        )
    log_density = jnp.asarray(log_density)
    if not jnp.issubdtype(log_density.dtype, jnp.inexact):
        raise TypeError(f"log_density is {log_density.dtype}. Pass floating-point numbers.")
    shape = log_density.shape

    def constant(name: str, x: ArrayLike) -> Array:
        x = lax.stop_gradient(jnp.asarray(x))
        if x.ndim > len(shape) or any(
            n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
        ):
            raise ValueError(
                f"{name} has shape {x.shape}, which does not broadcast to log_density's, {shape}. "
                "Give each sample one log-density and one cost."
            )
        return jnp.broadcast_to(x, shape)

    cost, baseline = constant("cost", cost), constant("baseline", baseline)
    dtype = jnp.result_type(log_density, cost, baseline)
    cost, baseline = cost.astype(dtype), baseline.astype(dtype)
    values = _scored(log_density, cost.real, cost - baseline)
    parts = families.real_parts(log_density)
    return mark(
        families.SCORES[bool(centered)],
        values,
        parts,
        families.real_parts(cost - baseline)[..., : parts.shape[-1]],
    )


def convex(
    loss: Callable[..., Array], *, sampler: Callable[[Array, Array], Array] | None = None
) -> Callable[..., Array]:
    """Marks your own convex loss of the model's output.

    The result serves the modes "empirical", "curvature_prop_GGN" and "exact_GGN", whose Hessian
    comes from autodiff; a negative eigenvalue of it counts as zero.

    Args:
        loss: `loss(outputs, *targets)` gives unreduced losses whose shape is that of the leading
            axes of `outputs`, each depending on its own outputs only. Pass it every array that it
            needs, instead of closing over them.
        sampler: `sampler(key, outputs)` draws the first target from the distribution of which
            `loss` is the negative log-likelihood. With it, mode "gradients" works too.

    >>> import jax.numpy as jnp, jaxcurv, optax
    >>> huber = jaxcurv.losses.convex(optax.huber_loss)
    >>> huber(jnp.array([0.5, 3.0]), jnp.zeros(2), delta=1.0)
    Array([0.125, 2.5  ], dtype=float32)
    """

    @functools.wraps(loss)
    def marked(outputs: ArrayLike, *args: Any, **kwargs: Any) -> Array:
        outputs = jnp.asarray(outputs)
        values = jnp.asarray(loss(outputs, *args, **kwargs))
        if values.shape != outputs.shape[: values.ndim]:
            raise ValueError(
                f"The loss has shape {values.shape}, which is not that of the leading axes of its "
                f"outputs, {outputs.shape}. Return one loss for each example or element."
            )
        targets, with_targets = trees.select((args, kwargs), trees.is_array)
        shape = outputs.shape

        def total(flat: Array, *targets: Array) -> Array:
            args, kwargs = with_targets(targets)
            return jnp.sum(loss(flat.reshape(shape), *args, **kwargs))

        draw = sampler and (lambda key, flat: sampler(key, flat.reshape(shape)))
        flat = outputs.reshape(*values.shape, math.prod(shape[values.ndim :]))
        kind = _by_autodiff(jax.grad(total), draw, flat.ndim)
        return mark(kind, values, flat, *map(jnp.asarray, targets))

    return marked


def _by_autodiff(gradient: Callable, draw: Callable | None, ndim: int) -> Loss:
    def mapped(f: Callable, outputs: Array) -> Callable:
        return functools.reduce(lambda f, _: jax.vmap(f), range(outputs.ndim - ndim), f)

    def gradients(outputs: Array, *targets: Array) -> Array:
        return mapped(gradient, outputs)(outputs, *targets)

    def sample(noise: Noise, outputs: Array, _: Array, *others: Array) -> Array:
        assert draw is not None
        keys = jax.random.split(noise.own_key, outputs.shape[: outputs.ndim - ndim])
        return gradients(outputs, mapped(draw, outputs)(keys, outputs), *others)

    def root(outputs: Array, *targets: Array) -> Root:
        _, product = jax.vjp(lambda x: gradients(x, *targets), outputs)
        units = jnp.eye(outputs.shape[-1], dtype=outputs.dtype)
        rows = jnp.expand_dims(units, range(1, outputs.ndim))
        hessian = jax.vmap(lambda e: product(jnp.zeros_like(outputs) + e)[0], out_axes=-1)(rows)
        values, vectors = linalg.eigh(hessian.reshape(-1, *units.shape))
        values, vectors = values.reshape(outputs.shape), vectors.reshape(hessian.shape)
        return lambda z: jnp.sum(vectors * (jnp.sqrt(values) * z)[..., None, :], -1)

    return Loss("losses.convex", gradients, sample if draw else None, None, root)
