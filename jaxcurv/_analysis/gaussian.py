"""A posterior at one prior and one noise: the formulas of its normal distribution."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._analysis import priors
from jaxcurv._analysis.noises import Parts
from jaxcurv._core import kernels, trees
from jaxcurv._core.pieces import total
from jaxcurv._matrices.base import Matrix, dense
from jaxcurv._matrices.inverses import Shift, shift_of


@trees.record
class Gaussian:
    """`N(mean, (βH + Λ)⁻¹)` over the parameters `names`. `H` is `curvature`, and `Λ` is `prior`.

    Attributes:
        scale: `β`, which multiplies the `loss` and its `rounding` too.
        rounding: Its magnitude is the prior under which the results are unreliable.
    """

    mean: dict[str, Array]
    curvature: Matrix
    loss: Array
    rounding: Array
    prior: Shift
    scale: Array
    names: tuple[str, ...] = jax.tree.static()

    def with_noise(self, parts: Parts, noise: Any) -> "Gaussian":
        """The same, with each of the loss's `parts` scaled to have this `noise`."""
        scales = parts.scales(noise).astype(self.scale.dtype)
        if not parts.has_rest and np.size(noise) == 1:
            return dataclasses.replace(self, scale=scales[0])
        return dataclasses.replace(
            self,
            curvature=parts.weighted(self.curvature, scales),
            loss=scales @ parts.losses,
            rounding=self.rounding * scales.max(),
        )

    def with_prior(self, prior: Shift) -> "Gaussian":
        return dataclasses.replace(self, prior=prior)

    def check(self) -> None:
        """Raises if the prior gives no distribution, and warns if rounding outweighs it."""
        prior = self.prior
        named = prior.items() if isinstance(prior, dict) else [("", prior)]
        known = {k: np.asarray(x) for k, x in named if not trees.is_traced(x)}
        for name, x in known.items():
            if not (x >= 0).all():
                label = f"prior_precision of {name}" if name else "prior_precision"
                raise ValueError(f"{label}={x.min()} is out of range. Pass 0 or more.")
        if kernels.is_staging() or trees.is_traced(self):
            return
        least = min(x.min() for x in known.values())
        if any(x.ndim for x in known.values()):
            positive = jax.tree.map(lambda x: x + (x == 0), prior)
            if np.isnan(self.with_prior(positive)._logdet()):
                raise ValueError(
                    "prior_precision differs within a Kronecker block, which cannot be solved. "
                    'Pass one number for each such weight or bias, or use curvature="diagonal" or '
                    '"full".'
                )
        if least == 0 and not np.isfinite(self._logdet()):
            raise ValueError(
                "prior_precision=0.0 is out of range here, since the curvature is singular. "
                "Pass a positive one, or leave out with wrt what no data determine."
            )
        floor = abs(float(self.rounding)) * float(self.scale)
        if least < floor and len(known) > 1:
            # What the data do not determine may have a stronger prior than the rest.
            variances = total(jnp.sum(x**2) for x in self.deviations().values())
            least = max(least, 1 / float(variances) / 100)
        if least < floor:
            warnings.warn(
                f"Rounding in {self.curvature.space.dtype} has left this curvature's small "
                f"eigenvalues so unsure that, with a prior precision under {floor:.1g}, variances "
                "may be off by over 5%. Standardise the inputs, use a stronger prior, or fit in "
                "float64.",
                RuntimeWarning,
                stacklevel=4,
            )

    def inverse(self) -> Any:
        """That of `H + Λ / β`, which is the precision over `β`."""
        # A quotient's derivative squares its divisor, which may then be out of range.
        shift = jax.tree.map(lambda x: x * jnp.exp(-jnp.log(self.scale)), self.prior)
        return self.curvature.inverse(shift, self.names)

    def _offsets(self, centre: Shift) -> dict[str, Array]:
        """`mean − centre`, and 0 where the prior holds an entry fixed."""
        dtype, prior = self.curvature.space.dtype, self.prior
        offsets = {k: self.mean[k].astype(dtype) - shift_of(centre, k) for k in self.names}
        return {k: jnp.where(jnp.isinf(shift_of(prior, k)), 0, x) for k, x in offsets.items()}

    def _penalty(self, offsets: dict[str, Array]) -> Array:
        """`dᵀΛd`, over the entries that are not fixed."""
        finite = {k: jnp.nan_to_num(shift_of(self.prior, k), posinf=0) for k in offsets}
        return total(jnp.sum(finite[k] * x**2) for k, x in offsets.items())

    @kernels.jit
    def _logdet(self) -> Array:
        return self.inverse().logdet()

    @kernels.jit
    def log_evidence(self, prior_mean: Shift) -> Array:
        """Without the likelihood's normaliser."""
        complexity = self._penalty(self._offsets(prior_mean)) + self.inverse().log_ratio()
        # A flat prior gives no data any probability.
        flat = jnp.array([jnp.any(x == 0) for x in jax.tree.leaves(self.prior)]).any()
        return jnp.where(flat, -jnp.inf, -self.scale * self.loss - complexity / 2)

    @kernels.jit(static_argnames=("per_parameter", "noises"))
    def tuned(
        self, parts: Parts, prior_mean: Shift, *, per_parameter: bool, noises: int
    ) -> tuple[Shift, Array, Array]:
        """`priors.maximize_evidence`, for that many `noises`. With none, the noise stays."""

        def log_ratio(prior: Shift, noise: Array) -> Array:
            own = self.with_noise(parts, noise) if noises else self
            return own.with_prior(prior).inverse().log_ratio()

        each = {k: jnp.sum(x**2) for k, x in self._offsets(prior_mean).items()}
        norms = each if per_parameter else total(each.values())
        return priors.maximize_evidence(log_ratio, norms, *parts.residuals(noises))

    @kernels.jit
    def deviations(self) -> dict[str, Array]:
        return {k: jnp.sqrt(x / self.scale) for k, x in self.inverse().diagonal().items()}

    @kernels.jit
    def covariance(self) -> Array:
        inverse = self.inverse()

        def product(v: dict[str, Array]) -> dict[str, Array]:
            return inverse.root(inverse.whiten({k: v[k] for k in self.names}))

        return dense(product, self.curvature.space) / self.scale

    @kernels.jit
    def log_density(self, values: dict[str, Array]) -> Array:
        d, prior = self._offsets(values), self.prior
        bent = self.curvature.multiply({k: d.get(k, jnp.zeros_like(x)) for k, x in values.items()})
        squares = self.scale * total(jnp.sum(x * bent[k]) for k, x in d.items()) + self._penalty(d)
        free = total(
            jnp.sum(jnp.isfinite(shift_of(prior, k)) & jnp.ones_like(x, bool)) for k, x in d.items()
        )
        return (self._logdet() + free * jnp.log(self.scale / (2 * math.pi)) - squares) / 2

    @kernels.jit
    def sample(self, key: Array) -> dict[str, Array]:
        space = self.curvature.space
        noise = jax.random.normal(key, (space.size_of(self.names),), space.dtype)
        offsets = self.inverse().root(space.split(noise, self.names))
        return {
            k: (self.mean[k] + x / jnp.sqrt(self.scale)).astype(self.mean[k].dtype)
            for k, x in offsets.items()
        }
