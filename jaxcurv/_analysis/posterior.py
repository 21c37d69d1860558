"""A fitted Laplace approximation: its evidence, predictions and samples, for any prior."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._analysis import links, predictions, priors
from jaxcurv._analysis.predictions import Prediction
from jaxcurv._core import checks, kernels, linalg, trees
from jaxcurv._core.pieces import total
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import MAX_DENSE_SIZE, Matrix, dense
from jaxcurv._matrices.inverses import Shift, shift_of
from jaxcurv.losses import BY_NAME


@trees.record
class Posterior:
    """What `laplace` returns: a pytree that stands for `N(θ, (H + Λ)⁻¹)`, whatever the prior `Λ`.

    `prior_precision` is a number, or a pytree with the structure of the parameters or of a prefix.
    Its leaves may be shaped like their parameters, unless that cuts across a Kronecker block. It
    may be 0 where `H` is not singular, and an infinite entry holds its parameter fixed.
    `prior_mean`, by default zero, is given in the same way. `noise` is the standard deviation of
    the observations, for a model fitted with `l2_loss` or `squared_error`; it replaces the one that
    the loss implies.

    Attributes:
        curvature: `H`, a matrix with `@`, `solve` and `to_dense`, which `influence` takes too.
        loss: `Σℓ` over the observations.
        count: Their number.
    """

    curvature: Matrix
    loss: Array
    count: Array
    arrays: dict[str, Array]
    # The prior precision below which results are unreliable.
    rounding: Array
    constants: tuple[tuple[str, Any], ...] = jax.tree.static()
    names: tuple[str, ...] = jax.tree.static()
    losses: tuple[str, ...] = jax.tree.static()

    @property
    def params(self) -> PyTree:
        """`θ`, the trained parameters."""
        return self._tree(self.arrays | dict(self.constants))

    def log_evidence(
        self, prior_precision: PyTree, *, noise: ArrayLike | None = None, prior_mean: PyTree = None
    ) -> Array:
        """The log marginal likelihood `−Σℓ − ½ dᵀΛd + ½ logdet Λ − ½ logdet(H + Λ)`.

        `d` is `θ − prior_mean`. It is differentiable. With `noise`, `Σℓ` is the whole normal
        negative log-likelihood, with its `count · log(noise √2π)`.
        """
        prior, scale = self._read(prior_precision, noise)
        return _log_evidence(self, prior, scale, self._mean(prior_mean), noise is not None)

    def tune(
        self,
        *,
        per_parameter: bool = False,
        noise: ArrayLike | None = None,
        prior_mean: PyTree = None,
    ) -> PyTree:
        """The prior precision at which `log_evidence` is greatest.

        With `per_parameter`, it is a pytree like the parameters, with `None` for constants.
        """
        return self._tune(bool(per_parameter), self._scale(noise), prior_mean)[0]

    def tune_with_noise(
        self, *, per_parameter: bool = False, prior_mean: PyTree = None
    ) -> tuple[PyTree, Array]:
        """The prior precision and the `noise` at which `log_evidence` is greatest."""
        variance = self._variance()
        prior, scale = self._tune(bool(per_parameter), None, prior_mean)
        return prior, jnp.sqrt(variance / scale)

    def std(self, prior_precision: PyTree, noise: ArrayLike | None = None) -> PyTree:
        """The standard deviations `√diag (H + Λ)⁻¹`, shaped like the parameters; 0 if fixed."""
        return _std(self, *self._read(prior_precision, noise))

    def covariance(
        self,
        prior_precision: PyTree,
        noise: ArrayLike | None = None,
        *,
        max_size: int = MAX_DENSE_SIZE,
    ) -> Array:
        """`(H + Λ)⁻¹` in the order of `ravel_pytree`, up to `max_size` rows; 0 where fixed."""
        if (size := self.curvature.space.size) > max_size:
            raise ValueError(
                f"The covariance would have shape {(size, size)}, and max_size={max_size:,}. Use "
                "std, or predict with an f that returns the parameters that you want."
            )
        return _covariance(self, *self._read(prior_precision, noise))

    def log_density(
        self, params: PyTree, prior_precision: PyTree, noise: ArrayLike | None = None
    ) -> Array:
        """The posterior's log density at `params`, over all but its constants.

        It is differentiable, and its negative is the penalty that keeps a later task near this one.
        """
        values = self.curvature.space.read(params, "params", "the posterior's parameters")
        return _log_density(self, values, *self._read(prior_precision, noise))

    def predict(
        self,
        f: Callable,
        x: Any,
        prior_precision: PyTree,
        *,
        noise: ArrayLike | None = None,
        joint: bool = False,
    ) -> Prediction:
        """`f(params, x)` of shape `(n, k)`, and its linearised covariance `J (H + Λ)⁻¹ Jᵀ`.

        The covariance is `(n, k, k)`, or in general `out.shape + out.shape[1:]`. If `joint`, it is
        that between all inputs, `out.shape + out.shape`. It is that of `f`: add `noise²` for that
        of a new observation. `x` may be a tuple of `f`'s arguments, or a `Dataset` of them.
        """
        prior, scale = self._read(prior_precision, noise)
        problem, inverse = Problem.of(f, self.params, (x,)), self._inverse(prior, scale)
        if not joint:
            mean, covariance = problem.map(predictions.each, inverse, self.names)
            return Prediction(mean, covariance / scale)
        mean, root = problem.map(predictions.whitened, inverse, self.names)
        predictions.check_size(shape := mean.shape * 2)
        return Prediction(mean, linalg.einsum("ip,jp->ij", root, root).reshape(shape) / scale)

    def probabilities(
        self,
        f: Callable,
        x: Any,
        prior_precision: PyTree,
        *,
        key: Array | None = None,
        num_samples: int = 1000,
        link: str | None = None,
    ) -> Array:
        """The class probabilities of the logits `f(params, x)`, averaged over the posterior.

        Without `key` it takes the probit approximation; with one, `num_samples` draws of the
        linearised logits. The `link` is "softmax", over the last axis, or "sigmoid", for a label
        to each logit. By default it is that of the loss. `x` is as in `predict`.
        """
        link = links.choose(self.losses, link)
        count = checks.positive_integer("num_samples", num_samples)
        problem = Problem.of(f, self.params, (x,))
        given = self._inverse(*self._read(prior_precision, None)), self.names, link
        if key is None:
            return problem.map(predictions.by_probit, *given)
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        return problem.map(lambda *x: predictions.by_sampling(*x, *given, next(keys), count))

    def sample(
        self, key: Array, prior_precision: PyTree, *, noise: ArrayLike | None = None
    ) -> PyTree:
        """Parameters drawn from the posterior. Those that `wrt` left out keep their values."""
        drawn = _sample(self, key, *self._read(prior_precision, noise))
        return self._tree(self.arrays | drawn | dict(self.constants))

    def __repr__(self) -> str:
        size = self.curvature.space.size_of(self.names)
        return f"Posterior over {size:,} parameters, with {type(self.curvature).__name__}"

    def _tree(self, leaves: dict[str, Any]) -> PyTree:
        space = self.curvature.space
        return space.structure.unflatten([leaves.get(name) for name, _, _ in space.leaves])

    def _variance(self) -> float:
        variance = getattr(BY_NAME.get(self.losses[0]), "variance", None)
        if len(self.losses) > 1 or variance is None:
            raise ValueError(
                "noise belongs to a model fitted with l2_loss or squared_error alone, and this one "
                f"has {', '.join(self.losses)}. Leave noise out, and use tune for the prior."
            )
        return variance

    def _scale(self, noise: ArrayLike | None) -> Array:
        """The factor `β` by which `noise` multiplies `Σℓ` and `H`."""
        dtype = self.curvature.space.dtype
        if noise is None:
            return jnp.ones((), dtype)
        variance = self._variance()
        checks.check("noise", noise, checks.POSITIVE)
        return variance / jnp.asarray(noise, dtype) ** 2

    def _mean(self, prior_mean: PyTree) -> Shift:
        given = 0.0 if prior_mean is None else prior_mean
        return priors.read("prior_mean", given, self.curvature.space, self.names)

    def _read(self, prior_precision: PyTree, noise: ArrayLike | None) -> tuple[Shift, Array]:
        """The prior and `β`, once those that are known now prove to give sound results."""
        space, scale = self.curvature.space, self._scale(noise)
        with jax.ensure_compile_time_eval():
            prior = priors.read("prior_precision", prior_precision, space, self.names)
        named = prior.items() if isinstance(prior, dict) else [("", prior)]
        known = {k: np.asarray(x) for k, x in named if not trees.is_traced(x)}
        for name, x in known.items():
            if not (x >= 0).all():
                label = f"prior_precision of {name}" if name else "prior_precision"
                raise ValueError(f"{label}={x.min()} is out of range. Pass 0 or more.")
        if kernels.is_staging() or trees.is_traced(self, prior, scale):
            return prior, scale
        least = min(x.min() for x in known.values())
        if any(x.ndim for x in known.values()):
            positive = jax.tree.map(lambda x: x + (x == 0), prior)
            if np.isnan(_logdet(self, positive, scale)):
                raise ValueError(
                    "prior_precision differs within a Kronecker block, which cannot be solved. "
                    'Pass one number for each such weight or bias, or use curvature="diagonal" or '
                    '"full".'
                )
        if least == 0 and not np.isfinite(_logdet(self, prior, scale)):
            raise ValueError(
                "prior_precision=0.0 is out of range here, since the curvature is singular, as a "
                "low rank always is. Pass a positive one, or leave out with wrt what no data "
                "determine."
            )
        if least < (floor := float(self.rounding) * float(scale)):
            warnings.warn(
                f"Rounding in {space.dtype} has left this curvature's small eigenvalues so unsure "
                f"that, with a prior precision under {floor:.1g}, variances may be off by over 5%. "
                'Standardise the inputs, use a stronger prior or curvature="full", or fit in '
                "float64 on a CPU or a GPU.",
                RuntimeWarning,
                stacklevel=3,
            )
        return prior, scale

    def _tune(self, per_parameter: bool, scale: Array | None, mean: PyTree) -> tuple[PyTree, Array]:
        prior, scale, converged = _tune(self, scale, self._mean(mean), per_parameter)
        if not trees.is_traced(converged) and not converged:
            message = (
                "The evidence has no maximum that tuning could find, as when a model fits its data "
                "exactly. Choose the noise or the prior yourself."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._tree(prior) if per_parameter else prior, scale

    def _inverse(self, prior: Shift, scale: ArrayLike) -> Any:
        """That of `H + Λ / β`, which is the posterior's precision over `β`."""
        return self.curvature.inverse(jax.tree.map(lambda x: x / scale, prior), self.names)

    def _offsets(self, centre: Shift, prior: Shift) -> dict[str, Array]:
        """`θ − centre`, and 0 where the prior holds an entry fixed."""
        dtype = self.curvature.space.dtype
        offsets = {k: self.arrays[k].astype(dtype) - shift_of(centre, k) for k in self.names}
        return {k: jnp.where(jnp.isinf(shift_of(prior, k)), 0, x) for k, x in offsets.items()}


def _penalty(prior: Shift, offsets: dict[str, Array]) -> Array:
    """`dᵀΛd`, over the entries that are not fixed."""
    return total(
        jnp.sum(jnp.nan_to_num(shift_of(prior, k), posinf=0) * x**2) for k, x in offsets.items()
    )


@kernels.jit
def _logdet(post: Posterior, prior: Shift, scale: Array) -> Array:
    return post._inverse(prior, scale).logdet()


@kernels.jit(static_argnums=4)
def _log_evidence(
    post: Posterior, prior: Shift, scale: Array, mean: Shift, normalized: bool
) -> Array:
    penalty = _penalty(prior, post._offsets(mean, prior))
    complexity = penalty + post._inverse(prior, scale).log_ratio()
    # A flat prior gives no data any probability.
    flat = jnp.array([jnp.any(x == 0) for x in jax.tree.leaves(prior)]).any()
    evidence = jnp.where(flat, -jnp.inf, -scale * post.loss - complexity / 2)
    if not normalized:
        return evidence
    return evidence - post.count / 2 * jnp.log(2 * math.pi * post._variance() / scale)


@kernels.jit(static_argnums=3)
def _tune(post: Posterior, scale: Array | None, mean: Shift, per_parameter: bool) -> tuple:
    def best_scale(penalty: Array) -> Array:
        return post.count / (2 * post.loss + penalty) if scale is None else scale

    each = {k: jnp.sum(x**2) for k, x in post._offsets(mean, jnp.ones(())).items()}
    norms = each if per_parameter else total(each.values())
    return priors.maximize_evidence(lambda x: post._inverse(x, 1.0).log_ratio(), norms, best_scale)


@kernels.jit
def _std(post: Posterior, prior: Shift, scale: Array) -> PyTree:
    variances = post._inverse(prior, scale).diagonal()
    return post.curvature.space.write({k: jnp.sqrt(x / scale) for k, x in variances.items()})


@kernels.jit
def _covariance(post: Posterior, prior: Shift, scale: Array) -> Array:
    inverse, space = post._inverse(prior, scale), post.curvature.space
    return (
        dense(lambda v: inverse.root(inverse.whiten({k: v[k] for k in post.names})), space) / scale
    )


@kernels.jit
def _log_density(post: Posterior, values: dict[str, Array], prior: Shift, scale: Array) -> Array:
    d = post._offsets(values, prior)
    bent = post.curvature.multiply({k: d.get(k, jnp.zeros_like(x)) for k, x in values.items()})
    squares = scale * total(jnp.sum(x * bent[k]) for k, x in d.items()) + _penalty(prior, d)
    free = total(
        jnp.sum(jnp.isfinite(shift_of(prior, k)) & jnp.ones_like(x, bool)) for k, x in d.items()
    )
    return (_logdet(post, prior, scale) + free * jnp.log(scale / (2 * math.pi)) - squares) / 2


@kernels.jit
def _sample(post: Posterior, key: Array, prior: Shift, scale: Array) -> dict[str, Array]:
    space = post.curvature.space
    noise = jax.random.normal(key, (space.size_of(post.names),), space.dtype)
    offsets = post._inverse(prior, scale).root(space.split(noise, post.names))
    return {
        k: (post.arrays[k] + x / jnp.sqrt(scale)).astype(post.arrays[k].dtype)
        for k, x in offsets.items()
    }
