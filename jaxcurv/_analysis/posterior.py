"""A fitted Laplace approximation: its evidence, predictions and samples, for any prior."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcurv._analysis import links, predictions, priors
from jaxcurv._analysis.gaussian import Gaussian
from jaxcurv._analysis.noises import Parts
from jaxcurv._analysis.predictions import Prediction
from jaxcurv._core import checks, trees
from jaxcurv._core.brief import brief
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import MAX_DENSE_SIZE, Matrix
from jaxcurv._matrices.display import Table
from jaxcurv._matrices.inverses import Shift, shift_of
from jaxcurv._tracing.families import BY_NAME

_CHILDREN = "curvature", "loss", "count", "arrays", "rounding", "terms"
_STATIC = "constants", "names", "losses", "named", "left_out"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """What `laplace` returns: a pytree that stands for `N(θ, (H + Λ)⁻¹)`, whatever the prior `Λ`.

    `prior_precision` is a number, or a pytree with the structure of the parameters or of a prefix.
    Its leaves may be shaped like their parameters, unless that cuts across a Kronecker block. It
    may be 0 where `H` is not singular, and the loss's own weight decay then counts. An infinite
    entry holds its parameter fixed. `prior_mean`, by default zero, is given in the same way.

    `noise` is the standard deviation of an observation of average weight, in the terms that are
    squares of data, and replaces the one that the loss implies. A list has one for each such term.

    Attributes:
        curvature: `H`, a matrix with `@`, `solve` and `to_dense`, which `influence` takes too.
        loss: `Σ w ℓ` over the observations and the constraints.
        count: The number of observations.
        terms: What `noise`, weight decay and `previous` need to know beyond those.
    """

    curvature: Matrix
    loss: Array
    count: Array
    arrays: dict[str, Array]
    # The prior precision below which results are unreliable. It is negative if the curvature was
    # not named: unlike `named`, which comes from an outline, that is in a checkpoint.
    rounding: Array
    constants: tuple[tuple[str, Any], ...]
    names: tuple[str, ...]
    losses: tuple[str, ...]
    terms: Parts | None = None
    method: str = ""
    named: bool = True
    left_out: tuple[str, ...] = ()

    def tree_flatten_with_keys(self) -> tuple[list, trees.Static]:
        # A checkpoint has an entry even for `None`, so `terms` is a child only if there are any.
        children = _CHILDREN if self.terms is not None else _CHILDREN[:-1]
        # `method` decides no result, and a posterior of an earlier release does not have it.
        aside = trees.Static(tuple(getattr(self, k) for k in _STATIC), self.method)
        return [(jax.tree_util.GetAttrKey(k), getattr(self, k)) for k in children], aside

    @classmethod
    def tree_unflatten(cls, aside: trees.Static, children: list) -> "Posterior":
        fields: dict[str, Any] = dict(zip(_CHILDREN, children, strict=False))
        return cls(**fields, **dict(zip(_STATIC, aside.key, strict=True)), method=aside.value)

    @property
    def params(self) -> PyTree:
        """`θ`, the trained parameters."""
        return self._tree(self.arrays | dict(self.constants))

    @property
    def least_prior(self) -> Array:
        """The prior precision under which rounding may put a variance off by over 5%."""
        return abs(self.rounding)

    def log_evidence(
        self, prior_precision: PyTree, *, noise: ArrayLike | None = None, prior_mean: PyTree = None
    ) -> Array:
        """The log marginal likelihood `−Σℓ − ½ dᵀΛd + ½ logdet Λ − ½ logdet(H + Λ)`.

        `d` is `θ − prior_mean`. It is differentiable. With `noise`, `Σℓ` is the whole normal
        negative log-likelihood, with its `count · log(noise √2π)`.
        """
        evidence = self._at(prior_precision, noise).log_evidence(self._mean(prior_mean))
        return evidence if noise is None else evidence - self._parts().normalizer(noise)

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
        return self._tune(self._with_noise(noise), per_parameter, prior_mean, noises=0)[0]

    def tune_with_noise(
        self, *, per_parameter: bool = False, prior_mean: PyTree = None, per_term: bool = False
    ) -> tuple[PyTree, Array]:
        """The prior precision and the `noise` at which `log_evidence` is greatest.

        With `per_term`, each term that is a square has its own, in the order of `describe`.
        """
        parts = self._parts()
        parts.check(self.losses)
        count = parts.noises if per_term else 1
        prior, noises = self._tune(self._with_noise(None), per_parameter, prior_mean, noises=count)
        return prior, noises if per_term else noises[0]

    def std(self, prior_precision: PyTree, noise: ArrayLike | None = None) -> PyTree:
        """The standard deviations `√diag (H + Λ)⁻¹`, shaped like the parameters; 0 if fixed."""
        self._check_named("std")
        return self.curvature.space.write(self._at(prior_precision, noise).deviations())

    def covariance(
        self,
        prior_precision: PyTree,
        noise: ArrayLike | None = None,
        *,
        max_size: int = MAX_DENSE_SIZE,
    ) -> Array:
        """`(H + Λ)⁻¹` in the order of `ravel_pytree`, up to `max_size` rows; 0 where fixed."""
        self._check_named("covariance")
        if (size := self.curvature.space.size) > max_size:
            raise ValueError(
                f"The covariance would have shape {(size, size)}, and max_size={max_size:,}. Use "
                "std, or predict with an f that returns the parameters that you want."
            )
        return self._at(prior_precision, noise).covariance()

    def log_density(
        self, params: PyTree, prior_precision: PyTree, noise: ArrayLike | None = None
    ) -> Array:
        """The posterior's log density at `params`, over all but its constants.

        It is differentiable, and its negative is the penalty that keeps a later task near this one.
        """
        values = self.curvature.space.read(params, "params", "the posterior's parameters")
        return self._at(prior_precision, noise).log_density(values)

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

        A scalar gets its variance. A pytree gets one of each leaf's covariance; if `joint`, each
        of its leaves is a pytree again, of that leaf's covariance with each.
        """
        gaussian, problem = self._at(prior_precision, noise), Problem.of(f, self.params, (x,))
        mean, covariance = predictions.predict(problem, gaussian.inverse(), self.names, joint)
        return Prediction(mean, jax.tree.map(lambda x: x / gaussian.scale, covariance))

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
        given = self._at(prior_precision, None).inverse(), self.names, link
        if key is None:
            return problem.map(predictions.by_probit, *given)
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        return problem.map(lambda *x: predictions.by_sampling(*x, *given, next(keys), count))

    def sample(
        self, key: Array, prior_precision: PyTree, *, noise: ArrayLike | None = None
    ) -> PyTree:
        """Parameters drawn from the posterior. Those that `wrt` left out keep their values."""
        drawn = self._at(prior_precision, noise).sample(key)
        return self._tree(self.arrays | drawn | dict(self.constants))

    def __repr__(self) -> str:
        size = self.curvature.space.size_of(self.names)
        kind = f'curvature="{self.method}"' if self.method else type(self.curvature).__name__
        text = f"Posterior over {size:,} parameters, with {kind}"
        if self.left_out:
            text += f". It leaves out the loss's terms that end in {', '.join(self.left_out)}"
        return text

    def _repr_html_(self) -> str:
        fields = {
            "params": self.params,
            "loss": self.loss,
            "count": self.count,
            "least_prior": self.least_prior,
        }
        rows = [{"field": name, "value": brief(x)} for name, x in fields.items()]
        return Table(repr(self), rows)._repr_html_()

    def _tree(self, leaves: dict[str, Any]) -> PyTree:
        space = self.curvature.space
        return space.structure.unflatten([leaves.get(name) for name, _, _ in space.leaves])

    def _parts(self) -> Parts:
        """`terms`. A posterior of release 0.3 or before has one, whose weights average 1."""
        if self.terms is not None:
            return self.terms
        variance = getattr(BY_NAME.get(self.losses[0]), "variance", None)
        noises = int(len(self.losses) == 1 and variance is not None)
        losses, counts = (jnp.pad(x[None], (0, noises)) for x in (self.loss, self.count))
        precisions = counts / variance if noises else 0 * counts  # type: ignore[operator]
        return Parts(losses, counts, precisions, decay={}, noises=noises, has_rest=not noises)

    def _parts_at(self, leaves: dict[str, Any]) -> Parts:
        """Those at other parameters, to the second order."""
        dtype = self.curvature.space.dtype
        step = {k: leaves[k].astype(dtype) - self.arrays[k].astype(dtype) for k in self.names}
        return self._parts().moved(self.curvature, step)

    def _with_noise(self, noise: Any) -> Gaussian:
        """The distribution under a prior precision of 1."""
        one = jnp.ones((), self.curvature.space.dtype)
        gaussian = Gaussian(
            mean=self.arrays,
            curvature=self.curvature,
            loss=self.loss,
            rounding=self.rounding,
            prior=one,
            scale=one,
            names=self.names,
        )
        if noise is None:
            return gaussian
        (parts := self._parts()).check(self.losses, noise)
        return gaussian.with_noise(parts, noise)

    def _check_named(self, name: str) -> None:
        if not self.named and (trees.is_traced(self.rounding) or np.signbit(self.rounding)):
            raise ValueError(
                f"This posterior is too large for the default to be exact, and its Kronecker "
                f"blocks can get a parameter's {name} wrong tenfold. Fit it with "
                'curvature="full", or fewer parameters with wrt; or accept them with '
                'curvature="kfac".'
            )

    def _mean(self, prior_mean: PyTree) -> Shift:
        given = 0.0 if prior_mean is None else prior_mean
        return priors.read("prior_mean", given, self.curvature.space, self.names)

    def _at(self, prior_precision: PyTree, noise: Any) -> Gaussian:
        """The distribution under this prior and noise, once they prove to be sound."""
        gaussian = self._with_noise(noise)
        with jax.ensure_compile_time_eval():
            prior = priors.read(
                "prior_precision", prior_precision, self.curvature.space, self.names
            )
        decay = self.terms.decay if self.terms else {}
        if decay and (
            trees.is_traced(prior) or not all(np.asarray(x).all() for x in jax.tree.leaves(prior))
        ):
            own = {k: shift_of(prior, k) for k in self.names}
            prior = {
                k: jnp.where(x == 0, decay.get(k, 0), x).astype(x.dtype) for k, x in own.items()
            }
        gaussian = gaussian.with_prior(prior)
        gaussian.check()
        return gaussian

    def _tune(self, gaussian: Gaussian, per_parameter: bool, mean: PyTree, noises: int) -> tuple:
        """The best prior, and that many of the best noises."""
        prior, noise, converged = gaussian.tuned(
            self._parts(), self._mean(mean), per_parameter=bool(per_parameter), noises=noises
        )
        if not trees.is_traced(converged) and not converged:
            message = (
                "The evidence has no maximum that tuning could find, as when a model fits its data "
                "exactly. Choose the noise or the prior yourself."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        elif trees.is_traced(converged):
            prior, noise = jax.tree.map(lambda x: jnp.where(converged, x, jnp.nan), (prior, noise))
        return self._tree(prior) if per_parameter else prior, noise
