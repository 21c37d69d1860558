"""A fitted Laplace approximation: its evidence, predictions and samples, for any prior."""

import dataclasses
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
from jaxcurv._analysis.noises import Parts
from jaxcurv._analysis.predictions import Prediction
from jaxcurv._core import checks, kernels, trees
from jaxcurv._core.brief import brief
from jaxcurv._core.pieces import total
from jaxcurv._core.trees import PyTree
from jaxcurv._estimation.problem import Problem
from jaxcurv._matrices.base import MAX_DENSE_SIZE, Matrix, dense
from jaxcurv._matrices.display import Table
from jaxcurv._matrices.inverses import Shift, shift_of
from jaxcurv._tracing.families import BY_NAME

_CHILDREN = "curvature", "loss", "count", "arrays", "rounding", "terms"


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
        static = self.constants, self.names, self.losses, self.named, self.left_out
        # `method` decides no result, and a posterior of an earlier release does not have it.
        aside = trees.Static(static, self.method)
        return [(jax.tree_util.GetAttrKey(k), getattr(self, k)) for k in children], aside

    @classmethod
    def tree_unflatten(cls, aside: trees.Static, children: list) -> "Posterior":
        (constants, names, losses, *flags), terms = aside.key, next(iter(children[5:]), None)
        return cls(*children[:5], constants, names, losses, terms, aside.value, *flags)  # type: ignore[call-arg]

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
        evidence = _log_evidence(*self._read(prior_precision, noise), self._mean(prior_mean))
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
        post, scale = self._with_noise(noise)
        return post._tune(bool(per_parameter), prior_mean, scale, 0)[0]

    def tune_with_noise(
        self, *, per_parameter: bool = False, prior_mean: PyTree = None, per_term: bool = False
    ) -> tuple[PyTree, Array]:
        """The prior precision and the `noise` at which `log_evidence` is greatest.

        With `per_term`, each term that is a square has its own, in the order of `describe`.
        """
        parts = self._parts()
        parts.check(self.losses)
        count = parts.noises if per_term else 1
        prior, noises = self._tune(bool(per_parameter), prior_mean, None, count)
        return prior, noises if per_term else noises[0]

    def std(self, prior_precision: PyTree, noise: ArrayLike | None = None) -> PyTree:
        """The standard deviations `√diag (H + Λ)⁻¹`, shaped like the parameters; 0 if fixed."""
        self._check_named("std")
        return self.curvature.space.write(_deviations(*self._read(prior_precision, noise)))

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
        return _covariance(*self._read(prior_precision, noise))

    def log_density(
        self, params: PyTree, prior_precision: PyTree, noise: ArrayLike | None = None
    ) -> Array:
        """The posterior's log density at `params`, over all but its constants.

        It is differentiable, and its negative is the penalty that keeps a later task near this one.
        """
        values = self.curvature.space.read(params, "params", "the posterior's parameters")
        return _log_density(*self._read(prior_precision, noise), values)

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
        post, prior, scale = self._read(prior_precision, noise)
        problem, inverse = Problem.of(f, self.params, (x,)), post._inverse(prior, scale)
        mean, covariance = predictions.predict(problem, inverse, self.names, joint)
        return Prediction(mean, jax.tree.map(lambda x: x / scale, covariance))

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
        given = Posterior._inverse(*self._read(prior_precision, None)), self.names, link
        if key is None:
            return problem.map(predictions.by_probit, *given)
        keys = (jax.random.fold_in(key, index) for index in itertools.count())
        return problem.map(lambda *x: predictions.by_sampling(*x, *given, next(keys), count))

    def sample(
        self, key: Array, prior_precision: PyTree, *, noise: ArrayLike | None = None
    ) -> PyTree:
        """Parameters drawn from the posterior. Those that `wrt` left out keep their values."""
        drawn = _sample(*self._read(prior_precision, noise), key)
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
        if len(self.losses) > 1 or variance is None:
            return Parts(
                self.loss[None], self.count[None], 0 * self.count[None], {}, None, None, 0, True
            )
        own = (jnp.stack([x, 0 * x]) for x in (self.loss, self.count, self.count / variance))
        return Parts(*own, {}, None, None, 1, False)  # type: ignore[call-arg, arg-type]

    def _parts_at(self, leaves: dict[str, Any]) -> Parts:
        """Those at other parameters, to the second order."""
        dtype = self.curvature.space.dtype
        step = {k: leaves[k].astype(dtype) - self.arrays[k].astype(dtype) for k in self.names}
        return _moved(self._parts(), self.curvature, step)

    def _with_noise(self, noise: Any) -> tuple["Posterior", Array]:
        """A posterior, and the factor `β` by which its loss and its curvature give `noise`."""
        one = jnp.ones((), self.curvature.space.dtype)
        if noise is None:
            return self, one
        (parts := self._parts()).check(self.losses, noise)
        scales = parts.scales(noise).astype(one.dtype)
        if not parts.has_rest and np.size(noise) == 1:
            return self, scales[0]
        curvature = parts.weighted(self.curvature, scales)
        rounding, loss = self.rounding * scales.max(), scales @ parts.losses
        return dataclasses.replace(self, curvature=curvature, loss=loss, rounding=rounding), one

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

    def _read(self, prior_precision: PyTree, noise: Any) -> tuple["Posterior", Shift, Array]:
        """`_with_noise`, with the prior between its results, once they prove to be sound."""
        post, scale = self._with_noise(noise)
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
        post._check_prior(prior, scale)
        return post, prior, scale

    def _check_prior(self, prior: Shift, scale: Array) -> None:
        space = self.curvature.space
        named = prior.items() if isinstance(prior, dict) else [("", prior)]
        known = {k: np.asarray(x) for k, x in named if not trees.is_traced(x)}
        for name, x in known.items():
            if not (x >= 0).all():
                label = f"prior_precision of {name}" if name else "prior_precision"
                raise ValueError(f"{label}={x.min()} is out of range. Pass 0 or more.")
        if kernels.is_staging() or trees.is_traced(self, prior, scale):
            return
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
                "prior_precision=0.0 is out of range here, since the curvature is singular. "
                "Pass a positive one, or leave out with wrt what no data "
                "determine."
            )
        floor = float(self.least_prior) * float(scale)
        if least < floor and len(known) > 1:
            # What the data do not determine may have a stronger prior than the rest.
            variances = total(
                jnp.sum(x**2) for x in jax.tree.leaves(_deviations(self, prior, scale))
            )
            least = max(least, 1 / float(variances) / 100)
        if least < floor:
            warnings.warn(
                f"Rounding in {space.dtype} has left this curvature's small eigenvalues so unsure "
                f"that, with a prior precision under {floor:.1g}, variances may be off by over 5%. "
                "Standardise the inputs, use a stronger prior, or fit in float64.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _tune(self, per_parameter: bool, mean: PyTree, scale: Any, noises: int) -> tuple:
        """The best prior, and the best `noises`, or none but the `scale` that is given."""
        prior, scale, converged = _tune(self, scale, self._mean(mean), per_parameter, noises)
        if not trees.is_traced(converged) and not converged:
            message = (
                "The evidence has no maximum that tuning could find, as when a model fits its data "
                "exactly. Choose the noise or the prior yourself."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        elif trees.is_traced(converged):
            prior, scale = jax.tree.map(lambda x: jnp.where(converged, x, jnp.nan), (prior, scale))
        return self._tree(prior) if per_parameter else prior, scale

    def _inverse(self, prior: Shift, scale: ArrayLike) -> Any:
        """That of `H + Λ / β`, which is the posterior's precision over `β`."""
        # A quotient's derivative squares its divisor, which may then be out of range.
        shift = jax.tree.map(lambda x: x * jnp.exp(-jnp.log(scale)), prior)
        return self.curvature.inverse(shift, self.names)

    def _offsets(self, centre: Shift, prior: Shift) -> dict[str, Array]:
        """`θ − centre`, and 0 where the prior holds an entry fixed."""
        dtype = self.curvature.space.dtype
        offsets = {k: self.arrays[k].astype(dtype) - shift_of(centre, k) for k in self.names}
        return {k: jnp.where(jnp.isinf(shift_of(prior, k)), 0, x) for k, x in offsets.items()}


_moved = kernels.jit(Parts.moved)


def _penalty(prior: Shift, offsets: dict[str, Array]) -> Array:
    """`dᵀΛd`, over the entries that are not fixed."""
    return total(
        jnp.sum(jnp.nan_to_num(shift_of(prior, k), posinf=0) * x**2) for k, x in offsets.items()
    )


@kernels.jit
def _logdet(post: Posterior, prior: Shift, scale: Array) -> Array:
    return post._inverse(prior, scale).logdet()


@kernels.jit
def _log_evidence(post: Posterior, prior: Shift, scale: Array, mean: Shift) -> Array:
    penalty = _penalty(prior, post._offsets(mean, prior))
    complexity = penalty + post._inverse(prior, scale).log_ratio()
    # A flat prior gives no data any probability.
    flat = jnp.array([jnp.any(x == 0) for x in jax.tree.leaves(prior)]).any()
    return jnp.where(flat, -jnp.inf, -scale * post.loss - complexity / 2)


@kernels.jit(static_argnums=(3, 4))
def _tune(post: Posterior, scale: Any, mean: Shift, per_parameter: bool, noises: int) -> tuple:
    parts = post._parts()

    def log_ratio(prior: Shift, noise: Array) -> Array:
        own, factor = post._with_noise(noise) if noises else (post, scale)
        return own._inverse(prior, factor).log_ratio()

    each = {k: jnp.sum(x**2) for k, x in post._offsets(mean, jnp.ones(())).items()}
    norms = each if per_parameter else total(each.values())
    return priors.maximize_evidence(log_ratio, norms, *parts.residuals(noises))


@kernels.jit
def _deviations(post: Posterior, prior: Shift, scale: Array) -> dict[str, Array]:
    return {k: jnp.sqrt(x / scale) for k, x in post._inverse(prior, scale).diagonal().items()}


@kernels.jit
def _covariance(post: Posterior, prior: Shift, scale: Array) -> Array:
    inverse, space = post._inverse(prior, scale), post.curvature.space
    return (
        dense(lambda v: inverse.root(inverse.whiten({k: v[k] for k in post.names})), space) / scale
    )


@kernels.jit
def _log_density(post: Posterior, prior: Shift, scale: Array, values: dict[str, Array]) -> Array:
    d = post._offsets(values, prior)
    bent = post.curvature.multiply({k: d.get(k, jnp.zeros_like(x)) for k, x in values.items()})
    squares = scale * total(jnp.sum(x * bent[k]) for k, x in d.items()) + _penalty(prior, d)
    free = total(
        jnp.sum(jnp.isfinite(shift_of(prior, k)) & jnp.ones_like(x, bool)) for k, x in d.items()
    )
    return (_logdet(post, prior, scale) + free * jnp.log(scale / (2 * math.pi)) - squares) / 2


@kernels.jit
def _sample(post: Posterior, prior: Shift, scale: Array, key: Array) -> dict[str, Array]:
    space = post.curvature.space
    noise = jax.random.normal(key, (space.size_of(post.names),), space.dtype)
    offsets = post._inverse(prior, scale).root(space.split(noise, post.names))
    return {
        k: (post.arrays[k] + x / jnp.sqrt(scale)).astype(post.arrays[k].dtype)
        for k, x in offsets.items()
    }
