"""Each of the optimizer's parts, with no model and no other part."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcurv import losses
from jaxcurv._estimation.options import Options
from jaxcurv._matrices import sums
from jaxcurv._matrices.blocks import Kronecker
from jaxcurv._matrices.layout import Layout, Place
from jaxcurv._matrices.regions import Region
from jaxcurv.optim.kfac.chosen_rate import ChosenRate
from jaxcurv.optim.kfac.damping import Damping, Evidence
from jaxcurv.optim.kfac.feedback import Feedback
from jaxcurv.optim.kfac.inverses import WIDE, invert, is_sound
from jaxcurv.optim.kfac.momentum import Momentum
from jaxcurv.optim.kfac.preconditioner import FactorInverses, squared_output_change
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.running import RunningFactors
from jaxcurv.optim.kfac.stacks import Stacks
from jaxcurv.optim.kfac.steps import GivenRate, Proposal
from tests.dense_answers import assert_close, normal

A, G = (x @ x.mT for x in (normal(1, 3, 5), normal(1, 2, 5)))
V = normal(1, 3, 2)


def batch(scale):
    return {"w": {"a": A, "rows": np.ones(1), "g": scale * G}}


PLACE = Place("w", Region("w", (3, 2), ((0, 3), (0, 2)), (0, 1), (1, 3, 2)))
STACKS = Stacks(Layout((PLACE,), ()), batch(1), {"w": V[0]})


def test_running_factors_average_the_batches_that_are_finite_and_not_empty(x64):
    part = RunningFactors(decay=0.5)
    state, flags = part.init(batch(1), float), []
    for scale in 1, np.nan, 0, 4:
        state, *found = jax.jit(part.update)(state, batch(scale), 1.0)
        flags.append(list(map(bool, found)))
    assert flags == [[True, True], [False, False], [True, False], [True, True]]
    assert_close(state.statistics, batch((0.5 * 1 + 4) / 1.5))


def test_weighted_uses_have_the_partial_traces_of_their_sum(x64):
    rng = np.random.default_rng(0)
    parts = [sums.Sums(np.zeros((1, 3, 3)), np.zeros(1), np.zeros((1, 2, 2)))]
    for rows, scale in (5, 1.0), (9, 30.0), (2, 0.1):
        a, g = scale * rng.normal(size=(1, 3, rows)), rng.normal(size=(1, 2, rows)) / scale
        parts.append(sums.Sums(a @ a.mT, np.full(1, float(rows)), g @ g.mT))
    found, expected = (
        sum(np.einsum("sij,skl->ijkl", x.mean_inputs, x.g) for x in terms)
        for terms in ([sums.weighted(parts, None)], parts)
    )
    for partial_trace in "iikl", "ijkk":
        assert_close(np.einsum(partial_trace, found), np.einsum(partial_trace, expected))


def test_rows_that_share_a_term_count_as_the_geometric_mean():
    statistics = {"w": batch(1)["w"] | {"rows": np.full(1, 64.0)}}
    assert [STACKS.rows(statistics, n).item() for n in (4, 64, 1000)] == [16, 64, 64]


def damping_of(a, g, given=None, before=None):
    earlier = {"w": Kronecker(a if before is None else before, g)}
    rows = jnp.full(1, 12.0)  # The inputs' share is √(3 / 12).
    evidence = Evidence(earlier, jnp.array(1.0), 1.0, jnp.array(7.0), rows, (), {})
    shifts, damping = Damping(given).choose(STACKS, {"w": Kronecker(a, g)}, 3, evidence)
    return shifts["w"].a[0], shifts["w"].g[0], damping


def test_damping_is_the_one_given_or_follows_the_mean_eigenvalue(x64):
    a = np.diag([1.0, 2.0, 3.0])[None]
    on_a, on_g, damping = damping_of(a, G, lambda count: 2.0 * count)
    assert_close([on_a[0] * on_g[0], damping], [6.0, 6.0])
    on_a, on_g, _ = damping_of(a, G)
    assert_close([on_a, on_g], [np.full(3, 0.5 * 2), [0.25 * np.trace(G[0]) / 2]])
    assert damping_of(a, 0 * G)[2] == 7  # The gradient's length.


def test_an_input_of_small_scale_is_damped_less_unless_it_is_rare(x64):
    a = np.diag([1e-4, 3.0, 3.0])[None]
    assert_close(damping_of(a, G)[0][0], 0.5 * 10 * 1e-4)
    assert_close(damping_of(a, G, before=a * [[0.1], [1], [1]])[0], np.full(3, a.sum() / 6))


def test_the_preconditioner_solves_with_its_factors(x64):
    part, factors = FactorInverses(), {"w": Kronecker(A, G)}
    shifts = {"w": Kronecker(jnp.array([[1.0, 2.0, 3.0]]), jnp.zeros((1, 1)))}
    state = jax.jit(lambda: part.refresh(STACKS, part.init(factors), factors, shifts))()
    dense = np.kron(A[0] + np.diag([1, 2, 3]), G[0])
    assert_close(part.apply(state, {"w": V}), np.linalg.solve(dense, V.ravel()))


def test_a_wide_inverse_is_kept_until_its_matrix_has_drifted():
    old = np.eye(WIDE, dtype=np.float32)[None]
    renew = jax.jit(lambda scale: invert([scale * old], None, [old])[0])
    np.testing.assert_array_equal(renew(1.1), old)
    np.testing.assert_allclose(renew(2.0), old / 2, rtol=1e-6)


def test_factors_that_are_padded_to_one_size_have_their_own_inverses(x64):
    factors = [x @ x.mT for x in (normal(2, 3, 9), normal(1, 7, 9), normal(3, 1, 9))]
    factors[0][1] *= -1
    found = jax.jit(lambda x: invert(x, None))(factors)
    assert [is_sound(x).tolist() for x in found] == [[True, False], [True], [True] * 3]
    for x, inverse in zip(factors, found, strict=True):
        assert_close(inverse[0], np.linalg.inv(x[0]))


def test_the_agreement_is_one_for_equal_gradients_and_zero_for_independent_ones():
    part = Momentum(0.9, 1)

    @jax.jit
    def agreements(grads):
        def step(total, pair):
            count, g = pair
            u = part.smooth(count, total, {"w": g})["w"]
            return part.add(count, total, {"w": g}), part.agreement(count, u @ u, u @ total["w"])

        return jax.lax.scan(step, {"w": 0 * grads[0]}, (jnp.arange(30), grads))[1][1:]

    noise = np.random.default_rng(0).normal(size=(30, 20_000)).astype(np.float32)
    np.testing.assert_allclose(agreements(noise[[0] * 30]), 1, atol=1e-3)
    np.testing.assert_allclose(agreements(noise), 0, atol=0.05)


def test_only_parameters_that_the_outputs_are_affine_in_count_as_linear():
    def loss(p, ids):
        hidden = jnp.tanh(p["table"][ids] @ p["inner"]) @ p["down"]
        return losses.l2_loss((hidden @ p["head"] + p["bias"][None]) / 2).mean()

    shapes = {"table": (7, 3), "inner": (3, 4), "down": (4, 5), "head": (5, 2), "bias": (2,)}
    params = {name: jnp.ones(shape) for name, shape in shapes.items()}
    roles = Roles.of(Options(loss, "exact").plan(params, (jnp.arange(6),)))
    assert roles == Roles(
        frozenset({"table"}), frozenset({"head", "bias"}), 12, False, None, None, 2
    )


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(losses.softmax_cross_entropy, 1), (losses.sigmoid_binary_cross_entropy, 5)],
)
def test_a_row_feeds_one_softmax_or_a_sigmoid_for_each_output(loss, expected):
    options = Options(lambda w, x: loss(x @ w, np.full((7, 5), 0.2)).mean(), "exact")
    roles = Roles.of(options.plan(jnp.ones((3, 5)), (jnp.ones((7, 3)),)))
    assert (roles.saturating, roles.losses_per_row) == (True, expected)


def test_the_output_change_is_that_of_the_rows_behind_the_factor(x64):
    rows = normal(9, 3)
    a, g_inverse = rows.T @ rows / 9, np.linalg.inv(G)
    direction = np.linalg.inv(a) @ V @ g_inverse
    expected = np.sqrt(np.sum((rows @ direction[0]) ** 2) / 9)
    assert_close(squared_output_change(direction, V, g_inverse).sum(), expected**2)


def rates(rule, loss=1.0, quadratic=1.0, rows=100.0, orthogonal=False, length=1.0, **kind):
    """A rule's answer for the direction `V`, at a gain of 1 and with a first loss of 1."""
    none = frozenset()
    roles = {"tables": none, "linear": none, "terms": 1, "scored": False}
    roles |= dict.fromkeys(("saturating", "logits"), 1.0 if kind.pop("saturating", False) else None)
    ones = jnp.ones(1)
    proposal = Proposal(
        count=jnp.array(100),
        feedback=Feedback(*jnp.array([1.0, loss, 1.0])),
        agreement=0.0,
        orthogonal=np.full(1, orthogonal),
        length=length * np.linalg.norm(V) * ones,
        quadratic=quadratic * ones,
        output_change=lambda: 50 * ones,
        rows=rows * ones,
        weights=np.linalg.norm(V) / 100 * ones,
    )
    return rule.rates(STACKS, Roles(**roles | {"losses_per_row": 1} | kind), proposal)


def chosen(trust_radius=None, norm_constraint=None):
    return ChosenRate(1.0, Momentum(None, 3), trust_radius, norm_constraint)


# The rate at which a step along `V` is as long as the block's size.
UNIT = math.sqrt(2) / np.linalg.norm(V)
FREE = chosen(math.inf, math.inf)
NO_CONSTRAINT = chosen(norm_constraint=math.inf)
HEAD = frozenset("w")


@pytest.mark.parametrize(
    ("rule", "case", "expected"),
    [
        (FREE, {}, 0.1),
        (FREE, {"orthogonal": True}, 0.4),
        (FREE, {"scored": True}, 0.4),
        (FREE, {"tables": HEAD}, 0.1 / 3),
        (chosen(math.inf), {"quadratic": 40.0}, 0.02),
        (chosen(math.inf), {"quadratic": 40.0, "loss": 0.004}, 0.01),
        (chosen(math.inf, 0.04), {"quadratic": 100.0}, 0.02),
        (NO_CONSTRAINT, {"rows": 4.0}, 0.014 * UNIT),
        (NO_CONSTRAINT, {"rows": 1e4, "orthogonal": True}, 0.14 * UNIT),
        (NO_CONSTRAINT, {"rows": 4.0, "loss": 1e-3}, 0.014 * UNIT),
        (NO_CONSTRAINT, {"rows": 4.0, "loss": 1e-3, "saturating": True}, 0.00014 * UNIT),
        (NO_CONSTRAINT, {"rows": 4.0, "linear": HEAD}, 0.1),
        (NO_CONSTRAINT, {"rows": 4.0, "linear": HEAD, "quadratic": 1e3}, 0.01),
        (NO_CONSTRAINT, {"rows": 4.0, "linear": HEAD, "saturating": True}, 0.056 * 2**0.5 / 50),
        (
            NO_CONSTRAINT,
            {"rows": 4.0, "linear": HEAD, "saturating": True, "loss": 300.0},
            30 * 0.056 * 2**0.5 / 50,
        ),
        (chosen(0.01), {"linear": HEAD, "loss": 0.02, "saturating": True}, 0.01 * UNIT),
        (GivenRate(2.0, math.inf, None), {}, 2.0),
        (GivenRate(2.0, math.inf, 0.25), {"quadratic": 4.0}, 0.25),
        (GivenRate(2.0, None, None), {}, 0.25 * UNIT),
    ],
)
def test_a_rule_takes_the_longest_step_within_its_bounds(x64, rule, case, expected):
    np.testing.assert_allclose(rates(rule, **case).blocks, expected, rtol=1e-6)


def test_only_inner_weights_under_a_saturating_loss_shrink(x64):
    found = rates(NO_CONSTRAINT, rows=4.0, saturating=True).shrinking
    np.testing.assert_allclose(found, 0.014**2, rtol=1e-6)
    many = rates(NO_CONSTRAINT, rows=4.0, saturating=True, losses_per_row=160).shrinking
    np.testing.assert_allclose(many, found / 10, rtol=1e-6)
    assert rates(NO_CONSTRAINT, saturating=True, linear=HEAD).shrinking == 0
    assert rates(NO_CONSTRAINT, saturating=True, length=np.inf).shrinking == 0
    assert rates(NO_CONSTRAINT).shrinking is None
    assert rates(chosen(0.01), saturating=True).shrinking is None


@pytest.mark.parametrize(
    ("first", "recent", "cross_entropy", "squared"),
    [(0, 0, 1, 1), (2, 4, 1, 1), (2, 0.5, 4, 1), (2, 0.02, 100, 0.1), (2, 0, 1e4, 0)],
)
def test_the_damping_follows_the_loss(first, recent, cross_entropy, squared):
    feedback = Feedback(*jnp.float32([first, recent, 1]))
    kinds = (Roles(frozenset(), frozenset(), 1, False, x, x, 1) for x in (1.0, None))
    found = [chosen().damping_scale(roles, feedback) for roles in kinds]
    np.testing.assert_allclose(found, [cross_entropy, squared], rtol=1e-6)


def test_weights_shrink_less_as_a_fit_becomes_exact(x64):
    cases = (rates(NO_CONSTRAINT, loss=x, rows=4.0, saturating=True) for x in (1.0, 0.1, 1e-3))
    found = [x.shrinking.item() / 0.014**2 for x in cases]
    np.testing.assert_allclose(found, [1, 1, 1e-4], rtol=1e-4)


def test_the_first_loss_of_cross_entropies_counts_as_that_of_even_odds_at_most():
    def ceiling(loss_fn):
        return chosen().loss_ceiling(Options(loss_fn).plan(np.ones((4, 5), "f"), ()).model, None)

    def softmax(z):
        return 3 * losses.softmax_cross_entropy_with_integer_labels(z, np.zeros(4, int)).mean()

    def both(z):
        return softmax(z) + losses.sigmoid_binary_cross_entropy(z, np.ones((4, 5), "f")).sum()

    for loss_fn in softmax, both:
        assert_close(ceiling(loss_fn), loss_fn(jnp.zeros((4, 5))), 1e-6)
    assert ceiling(lambda z: softmax(z) + losses.l2_loss(z).sum()) == np.inf


def test_only_the_rows_of_very_small_inputs_count_less_in_the_chosen_radius():
    inverse = jnp.diag(jnp.array([2.0, 2e4, 2e6]))[None]
    assert_close(chosen().row_weights(inverse), np.reshape([1, 1, 0.01], (1, 3, 1)), 1e-6)
    assert chosen(trust_radius=0.1).row_weights(inverse) == 1
