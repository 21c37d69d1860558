"""A fitted Laplace approximation: its evidence, predictions and samples, for any prior."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._analysis import links, priors
from jaxcurv._analysis.batches import Batches, join
from jaxcurv._analysis.blockwise import BlockPrecision
from jaxcurv._analysis.columns import size_of, split
from jaxcurv._analysis.low_rank import LowRank, LowRankPrecision
from jaxcurv._analysis.priors import Prior
from jaxcurv._core import checks, trees
from jaxcurv._core.sharding import replicated
from jaxcurv._core.trees import PyTree, promoting
from jaxcurv._estimation import rows
from jaxcurv._matrices.factors import Eigenfactors

# The variance of the normal of which each loss is the negative log-likelihood.
_VARIANCES = {"l2_loss": 1.0, "squared_error": 0.5}
_STATIC = {"static": True}


class Prediction(NamedTuple):
    """The outputs `(n, k)` at the trained parameters, and each example's covariance `(n, k, k)`."""

    mean: Array
    covariance: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `laplace` returns: a pytree that stands for `N(θ, (H + Λ)⁻¹)`, whatever the prior `Λ`.

    `prior_precision` is a positive number, or a pytree of them with the structure of the parameters
    or of a prefix. The prior's mean is zero. `noise` is the standard deviation of the observations,
    for a model fitted with `l2_loss` or `squared_error`; it replaces the one that the loss implies.

    Attributes:
        curvature: `H`, a matrix with `@` and `to_dense`, which `influence` takes too.
        loss: `Σℓ` over the observations.
        count: Their number.
    """

    curvature: Eigenfactors | LowRank
    loss: Array
    count: Array
    arrays: dict[str, Array]
    # The prior precision below which results are unreliable.
    rounding: Array
    constants: tuple[tuple[str, Any], ...] = dataclasses.field(metadata=_STATIC)
    names: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    losses: tuple[str, ...] = dataclasses.field(metadata=_STATIC)

    @property
    def params(self) -> PyTree:
        """`θ`, the trained parameters."""
        return self._tree(self.arrays | dict(self.constants))

    def log_evidence(self, prior_precision: PyTree, *, noise: ArrayLike | None = None) -> Array:
        """The log marginal likelihood `−Σℓ − ½ θᵀΛθ + ½ logdet Λ − ½ logdet(H + Λ)`.

        It is differentiable. With `noise`, `Σℓ` is the whole normal negative log-likelihood, with
        its `count · log(noise √2π)`.
        """
        prior, scale = self._read(prior_precision, noise)
        return _log_evidence(self, prior, scale, normalized=noise is not None)

    def tune(self, *, per_parameter: bool = False, noise: ArrayLike | None = None) -> PyTree:
        """The prior precision at which `log_evidence` is greatest.

        With `per_parameter`, it is a pytree like the parameters, with `None` for constants.
        """
        return self._tune(bool(per_parameter), self._scale(noise))[0]

    def tune_with_noise(self, *, per_parameter: bool = False) -> tuple[PyTree, Array]:
        """The prior precision and the `noise` at which `log_evidence` is greatest."""
        variance = self._variance()
        prior, scale = self._tune(bool(per_parameter), None)
        return prior, jnp.sqrt(variance / scale)

    def predict(
        self, f: Callable, x: Any, prior_precision: PyTree, *, noise: ArrayLike | None = None
    ) -> Prediction:
        """`f(params, x)` of shape `(n, k)`, and its linearised covariance `J (H + Λ)⁻¹ Jᵀ`.

        The covariance is `(n, k, k)`, or in general `out.shape + out.shape[1:]`. It is that of `f`:
        add `noise²` for that of a new observation. `x` may be a `Dataset` of `f`'s arguments.
        """
        prior, scale = self._read(prior_precision, noise)
        parts = [jax.block_until_ready(_predict(self, f, prior, scale, *b)) for b in _inputs(f, x)]
        return Prediction(*(join(list(own)) for own in zip(*parts, strict=True)))

    def probabilities(
        self,
        f: Callable,
        x: Any,
        prior_precision: PyTree,
        *,
        key: Array | None = None,
        num_samples: int = 1000,
    ) -> Array:
        """The class probabilities of the logits `f(params, x)`, averaged over the posterior.

        Without `key` it takes the probit approximation; with one, `num_samples` draws of the
        logits from `predict`. The classes are on the last axis. If the model was fitted with
        `sigmoid_binary_cross_entropy`, each logit gives the probability of its own label.
        """
        if set(self.losses) <= {*_VARIANCES, "gaussian_negative_log_likelihood"}:
            raise ValueError(
                f"{self.losses[0]} is for regression, which has no classes. Use predict."
            )
        count = checks.positive_integer("num_samples", num_samples)
        binary = self.losses == ("sigmoid_binary_cross_entropy",)
        (prior, scale), parts = self._read(prior_precision, None), []
        for index, batch in enumerate(_inputs(f, x)):
            logits = _predict(self, f, prior, scale, *batch)
            if key is None:
                part = links.probit(*logits, binary)
            else:
                part = links.sampled(jax.random.fold_in(key, index), *logits, binary, count)
            parts.append(jax.block_until_ready(part))
        return join(parts)

    def sample(
        self, key: Array, prior_precision: PyTree, *, noise: ArrayLike | None = None
    ) -> PyTree:
        """Parameters drawn from the posterior. Those that `wrt` left out keep their values."""
        drawn = _sample(self, key, *self._read(prior_precision, noise))
        return self._tree(self.arrays | drawn | dict(self.constants))

    def __repr__(self) -> str:
        size = size_of(self.curvature.space, self.names)
        return f"Posterior over {size:,} parameters, with {type(self.curvature).__name__}"

    def _tree(self, leaves: dict[str, Any]) -> PyTree:
        space = self.curvature.space
        return space.structure.unflatten([leaves.get(name) for name, _, _ in space.leaves])

    def _variance(self) -> float:
        if len(self.losses) > 1 or self.losses[0] not in _VARIANCES:
            raise ValueError(
                "noise belongs to a model fitted with l2_loss or squared_error alone, and this one "
                f"has {', '.join(self.losses)}. Leave noise out, and use tune for the prior."
            )
        return _VARIANCES[self.losses[0]]

    def _scale(self, noise: ArrayLike | None) -> Array:
        """The factor `β` by which `noise` multiplies `Σℓ` and `H`."""
        dtype = self.curvature.space.dtype
        if noise is None:
            return jnp.ones((), dtype)
        return self._variance() / priors.positive("noise", noise, dtype) ** 2

    def _read(self, prior_precision: PyTree, noise: ArrayLike | None) -> tuple[Prior, Array]:
        space, scale = self.curvature.space, self._scale(noise)
        everything = [name for name, _, _ in space.leaves]
        prior = priors.read_prior(prior_precision, self.names, everything, space.dtype)
        self._check_rounding(prior, scale)
        return prior, scale

    def _check_rounding(self, prior: Prior, scale: Array) -> None:
        if any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((prior, scale, self.rounding))
        ):
            return
        if min(map(float, jax.tree.leaves(prior))) < (floor := float(self.rounding) * float(scale)):
            warnings.warn(
                f"A prior precision under {floor:.1g} is less than the rounding error of this "
                f"curvature's eigenvalues in {self.curvature.space.dtype}, so the result may be "
                "far off. Standardise the inputs, use a stronger prior, or fit in float64.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _tune(self, per_parameter: bool, scale: Array | None) -> tuple[PyTree, Array]:
        prior, scale, converged = _tune(self, scale, per_parameter)
        if not isinstance(converged, jax.core.Tracer) and not converged:
            message = (
                "The evidence has no maximum that tuning could find, as when a model fits its data "
                "exactly. Choose the noise or the prior yourself."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._tree(prior) if per_parameter else prior, scale

    def _precision(self, prior: Prior, scale: ArrayLike) -> BlockPrecision | LowRankPrecision:
        """`H + Λ / β`, which is the posterior's precision over `β`."""
        prior = jax.tree.map(lambda x: x / scale, prior)
        if isinstance(self.curvature, LowRank):
            return LowRankPrecision(self.curvature, prior)
        return BlockPrecision(self.curvature, prior)

    def _norms(self) -> dict[str, Array]:
        dtype = self.curvature.space.dtype
        return {k: jnp.sum(self.arrays[k].astype(dtype) ** 2) for k in self.names}


def _inputs(f: Callable, x: Any) -> Batches:
    if not callable(f):
        raise TypeError(f"f is a {type(f).__name__}. Pass the function f(params, x) first.")
    return Batches((x,), None)


@functools.partial(jax.jit, static_argnames="normalized")
def _log_evidence(post: Posterior, prior: Prior, scale: Array, normalized: bool) -> Array:
    penalty = sum(priors.precision_of(prior, k) * x for k, x in post._norms().items())
    evidence = -scale * post.loss - (penalty + post._precision(prior, scale).log_ratio) / 2
    if not normalized:
        return evidence
    return evidence - post.count / 2 * jnp.log(2 * math.pi * post._variance() / scale)


@functools.partial(jax.jit, static_argnums=2)
def _tune(post: Posterior, scale: Array | None, per_parameter: bool) -> tuple[Any, Array, Array]:
    def best_scale(penalty: Array) -> Array:
        return post.count / (2 * post.loss + penalty) if scale is None else scale

    norms = post._norms() if per_parameter else jnp.asarray(sum(post._norms().values()))
    return priors.maximize_evidence(lambda x: post._precision(x, 1.0).log_ratio, norms, best_scale)


@trees.jit_arrays
def _predict(post: Posterior, f: Callable, prior: Prior, scale: Array, *batch: Any) -> Prediction:
    mean = rows.checked_output(f, post.params, *batch)
    if math.prod(shape := mean.shape + mean.shape[1:]) > rows.MAX_DENSE_ROWS:
        raise ValueError(
            f"The covariance would have shape {shape}, over the limit of {rows.MAX_DENSE_ROWS:,} "
            "entries. Return fewer outputs from f, pass fewer examples, or use sample."
        )
    found = rows.jacobian_source(f, post.params, batch, post.names).rows()
    covariance = replicated(lambda post, *x: post._precision(*x[1:]).covariance(x[0]))
    return Prediction(mean, covariance(post, found, prior, scale).reshape(shape) / scale)


@jax.jit
@promoting
def _sample(post: Posterior, key: Array, prior: Prior, scale: Array) -> dict[str, Array]:
    space, keys = post.curvature.space, jax.random.split(key)
    flat = jax.random.normal(keys[0], (size_of(space, post.names),), space.dtype)
    noise = {k: x.reshape(post.arrays[k].shape) for k, x in split(flat, space, post.names).items()}
    offsets = post._precision(prior, scale).draw(keys[1], noise)
    return {
        k: (post.arrays[k] + x / jnp.sqrt(scale)).astype(post.arrays[k].dtype)
        for k, x in offsets.items()
    }
