"""A new curvature takes what docs/extending.md says: one file, such as this, and one line."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from jaxcurv._analysis.fitting import Fitted
from jaxcurv._analysis.laplace import CURVATURES
from jaxcurv._core import trees
from jaxcurv._estimation.ekfac import factors_of
from jaxcurv._matrices.base import Solvable, Space
from jaxcurv._matrices.inverses import Definite, shift_of
from tests.dense_answers import assert_close, normal


@trees.record
class Isotropic(Solvable):
    """The multiple of the identity that has the curvature's trace."""

    value: jax.Array
    space: Space = jax.tree.static()

    def multiply(self, v):
        return {name: self.value * x for name, x in v.items()}

    def inverse(self, shift, names, solver=None):
        floats = self.space.floats
        return Shifted(
            self.value, {k: jnp.broadcast_to(shift_of(shift, k), floats[k].shape) for k in names}
        )


@trees.record
class Shifted(Definite):
    value: jax.Array
    shift: dict

    def root(self, v):
        return {k: v[k] / jnp.sqrt(self.value + x) for k, x in self.shift.items()}

    def diagonal(self):
        return {k: 1 / (self.value + x) for k, x in self.shift.items()}

    def logdet(self):
        return sum(jnp.log(self.value + x).sum() for x in self.shift.values())

    def log_ratio(self):
        return sum(jnp.log1p(self.value / x).sum() for x in self.shift.values())


def isotropic(fitting):
    space, previous = fitting.problem.space, fitting.previous
    value = fitting.run(factors_of).trace() / space.size
    return Fitted(Isotropic(value + (previous.value if previous else 0), space), 0.0, None)


def test_a_new_curvature_serves_the_posterior_and_influence(x64, monkeypatch):
    monkeypatch.setitem(CURVATURES, "isotropic", (isotropic, True))

    def each(w, x, y):
        return jaxcurv.losses.l2_loss(x @ w, y)

    w, x, y = normal(3), normal(6, 3), normal(6)
    data = jaxcurv.Dataset([(x[:3], y[:3]), (x[3:], y[3:])])
    post = jaxcurv.laplace(lambda *args: each(*args).mean(), w, data, curvature="isotropic")
    h, g = np.sum(x**2) / 3, (x @ w - y)[:, None] * x
    twice = jaxcurv.laplace(
        lambda *args: each(*args).mean(), w, data, curvature="isotropic", previous=post
    )
    assert_close(twice.curvature @ w, 2 * h * w)
    options = {"curvature": post.curvature, "damping": 2.0}
    evidence = -np.sum((x @ w - y) ** 2) / 2 - w @ w - 1.5 * np.log1p(h / 2)
    prior = float(post.tune())
    assert_close(prior, 3 * h / (h + prior) / (w @ w), 1e-6)
    assert_close(post.log_evidence(2.0), evidence)
    assert_close(post.std(2.0), np.full(3, (h + 2) ** -0.5))
    assert_close(post.covariance(2.0), np.eye(3) / (h + 2))
    assert_close(post.curvature.solve(w, 2.0), w / (h + 2))
    assert_close(post.predict(lambda w, x: x @ w, x, 2.0).covariance, np.sum(x**2, 1) / (h + 2))
    assert_close(jaxcurv.influence(each, w, (x, y), data, **options), g @ g.T / (h + 2))
    assert_close(jaxcurv.self_influence(each, w, data, **options), np.sum(g**2, 1) / (h + 2))
