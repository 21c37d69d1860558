"""Each of the optimizer's parts, with no model and no other part."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxcurv._matrices.blocks import Kronecker
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.regions import Region
from jaxcurv.optim.damping import Damping
from jaxcurv.optim.preconditioner import FactorInverses
from jaxcurv.optim.running import RunningFactors
from jaxcurv.optim.stacks import Stacks
from jaxcurv.optim.steps import Feedback, StepControl
from tests.dense_answers import assert_close, normal

A, G = (x @ x.mT for x in (normal(1, 3, 5), normal(1, 2, 5)))
V = normal(1, 3, 2)


def batch(scale):
    return {"w": {"a": A, "rows": np.ones(1), "g": scale * G}}


def test_running_factors_average_the_batches_that_are_finite_and_not_empty(x64):
    part = RunningFactors(decay=0.5)
    state, flags = part.init(batch(1), float), []
    for scale in 1, np.nan, 0, 4:
        state, *found = jax.jit(part.update)(state, batch(scale), True)
        flags.append(list(map(bool, found)))
    assert flags == [[True, True], [False, False], [True, False], [True, True]]
    assert_close(state.statistics, batch((0.5 * 1 + 4) / 1.5))


def test_damping_is_the_one_given_or_follows_the_mean_eigenvalue(x64):
    factors = {"w": Kronecker(A, G), "unreached": Kronecker(A, 0 * G)}
    assert Damping(lambda count: 2.0 * count).choose(factors, 3)[0]["w"] == 6
    chosen, mean = Damping(None).choose(factors, 0)[0], np.trace(np.kron(A[0], G[0])) / 6
    assert_close([chosen["w"], chosen["unreached"]], [mean / 20, mean])


def test_the_preconditioner_solves_with_its_factors(x64):
    part, factors = FactorInverses(), {"w": Kronecker(A, G)}
    state = jax.jit(lambda: part.refresh(part.init(factors), factors, {"w": 0.0}, set()))()
    assert_close(part.apply(state, {"w": V}), np.linalg.solve(np.kron(A[0], G[0]), V.ravel()))


def test_the_step_rule_stops_at_the_norm_constraint(x64):
    place = Place("w", Region("w", (3, 2), ((0, 3), (0, 2)), (0, 1), (1, 3, 2)))
    stacks = Stacks(Layout((place,), ()), batch(1), {"w": V[0]})
    part = StepControl(2.0, None, None, math.inf, norm_constraint=0.25)
    feedback = Feedback(*jnp.ones(3))
    step, _ = part.step(stacks, {"w": V}, jnp.array(4.0), {"w": V[0]}, jnp.array(0), feedback)
    assert_close(step, -0.25 * V)
