"""A posterior's loss in parts: the terms that a noise scales, each by itself, and the rest."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcurv._core import checks, kernels, linalg, trees
from jaxcurv._matrices.blocks import Diagonal, Eigen
from jaxcurv._matrices.low_rank import Gram, LowRank


@trees.record
class Parts:
    """Each vector has an entry for each of the `noises` terms that are squares of data, and a last
    one for all other terms, which counts if it `has_rest`.

    Attributes:
        losses: `Σ w ℓ`.
        counts: The numbers of observations.
        precisions: The sums of their inverse variances, as the loss has them.
        decay: The curvature of plain weight decay, by parameter.
        shares: Each part's share of the curvature, if there are several. For eigenpairs it is a
            matrix in the basis that makes the whole the identity, and for blocks a number for each
            eigenvalue.
        slopes: Each part's gradient, stacked, by parameter.
    """

    losses: Array
    counts: Array
    precisions: Array
    decay: dict[str, Array]
    shares: Any = None
    slopes: Any = None
    noises: int = jax.tree.static(default=0)
    has_rest: bool = jax.tree.static(default=False)

    def places(self, earlier: "Parts") -> np.ndarray:
        """The matrix that takes `earlier`'s parts to these. Unlike terms join the first."""
        if earlier.noises == self.noises:
            return np.eye(self.noises + 1, dtype=np.float32)
        return np.eye(self.noises + 1, dtype=np.float32)[:, [0] * earlier.noises + [-1]]

    def after(self, earlier: "Parts") -> "Parts":
        """These, with those of a previous posterior."""
        places, has_rest = self.places(earlier), self.has_rest or earlier.has_rest
        sums: dict[str, Any] = {
            k: getattr(self, k) + jnp.sum(places * getattr(earlier, k)[None], 1)
            for k in ("losses", "counts", "precisions")
        }

        def added(own: Array, theirs: Array) -> Array:
            moved = linalg.einsum("ij,j...->i...", places[:, : len(theirs)], theirs)
            return moved.at[: len(own)].add(own)[: self.noises + has_rest]

        slopes = jax.tree.map(added, self.slopes, earlier.slopes)
        return Parts(
            **sums, decay=earlier.decay, slopes=slopes, noises=self.noises, has_rest=has_rest
        )

    @kernels.jit
    def moved(self, matrix: Any, step: dict[str, Array]) -> "Parts":
        """These after a `step` of the parameters, whose curvature is `matrix`."""
        own = np.eye(self.noises + 1, dtype=np.float32)[: self.noises + self.has_rest]
        whole = {
            k: step.get(k, jnp.zeros(x.shape, x.dtype)) for k, x in matrix.space.floats.items()
        }
        each = [self.weighted(matrix, x) if len(own) > 1 else matrix for x in own]
        images = [x.multiply(whole) for x in each]
        bent = {name: jnp.stack([x[name] for x in images]) for name in step}
        # A posterior of release 0.3 or before has no slopes, and is taken for a minimum.
        slopes = self.slopes or jax.tree.map(jnp.zeros_like, bent)
        rise = sum(
            (slopes[k] + bent[k] / 2).reshape(len(own), -1) @ x.ravel() for k, x in step.items()
        )
        losses = self.losses.at[: len(own)].add(rise)
        return dataclasses.replace(self, losses=losses, slopes=jax.tree.map(jnp.add, slopes, bent))

    def check(self, losses: tuple[str, ...], noise: Any = 1.0) -> None:
        """Raises unless `noise` fits these parts, of a model with these `losses`."""
        if not self.noises:
            raise ValueError(
                "noise belongs to a model fitted with l2_loss or another square, and this one has "
                f"{', '.join(losses)}. Leave noise out, and use tune for the prior."
            )
        if np.shape(noise := _vector(noise)) not in ((1,), (self.noises,)):
            raise ValueError(
                f"noise has {noise.size} numbers, and the loss has {self.noises} squares of data. "
                "Pass one number, or a list with one for each, in the order of describe."
            )
        for x in () if trees.is_traced(noise) else np.asarray(noise):
            checks.check("noise", float(x), checks.POSITIVE)

    def _grouped(self, x: Array, groups: int) -> Array:
        return x[: self.noises].reshape(groups, -1).sum(1)

    def _mean_precisions(self, groups: int) -> Array:
        precisions, counts = (self._grouped(x, groups) for x in (self.precisions, self.counts))
        return linalg.ratio(precisions, counts, 1.0)

    def scales(self, noise: Any) -> Array:
        """What each part is multiplied by, if an observation of average weight has this noise."""
        noise = _vector(noise)
        scales = (1 / noise) ** 2 / self._mean_precisions(len(noise))
        return jnp.append(jnp.broadcast_to(scales, self.noises), 1)

    def normalizer(self, noise: Any) -> Array:
        """`Σ log(noise √2π)` over the observations."""
        noise = _vector(noise)
        logs = jnp.log(noise * math.sqrt(2 * math.pi)).astype(self.counts.dtype)
        return jnp.sum(self._grouped(self.counts, len(noise)) * logs)

    def residuals(self, groups: int) -> tuple[Array, Array]:
        """`Σr²` with weights that average 1, and `n`: of all squares, of each, or of none."""
        if not groups:
            return self.losses[:0], self.counts[:0]
        squares = 2 * self._grouped(self.losses, groups) / self._mean_precisions(groups)
        return squares, self._grouped(self.counts, groups)

    def weighted(self, matrix: Any, scales: Array) -> Any:
        """`matrix`, with each part's share of it multiplied by its scale."""

        def mixed(shares: Array | None) -> Array:
            if shares is None:
                return jnp.asarray(scales[0])
            return linalg.einsum("k,k...->...", jnp.asarray(scales[: len(shares)]), shares)

        if not isinstance(matrix, LowRank):
            blocks = {
                name: x | {k: x[k] * mixed(self.shares and self.shares[name])}
                for name, x in matrix.blocks.items()
                for k in x.keys() & {Eigen.KEY, Diagonal.KEY}
            }
            return dataclasses.replace(matrix, blocks=blocks)
        if self.shares is None:
            return dataclasses.replace(matrix, values=mixed(None) * matrix.values)
        mixture = mixed(self.shares)
        # A scale of zero, or one far below the others, must not make it indefinite by rounding.
        floor = len(mixture) * jnp.finfo(mixture.dtype).eps * jnp.diagonal(mixture)
        lower = jnp.linalg.cholesky(mixture + jnp.diag(floor + jnp.finfo(floor.dtype).tiny))
        root = lower.T * jnp.sqrt(matrix.values)[None]
        rows = {k: linalg.einsum("ij,jp->ip", root, x) for k, x in matrix.vectors.items()}
        return Gram(rows, jnp.ones_like(matrix.values), matrix.space)


def _vector(noise: Any) -> Array:
    return jnp.atleast_1d(jnp.asarray(noise, float))
