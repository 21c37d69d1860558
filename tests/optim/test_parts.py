"""Each of the optimizer's parts, with no model and no other part."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm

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
from jaxcurv.optim.kfac.preconditioner import FactorInverses, squared_output_change, squared_outputs
from jaxcurv.optim.kfac.roles import Roles
from jaxcurv.optim.kfac.running import RunningFactors
from jaxcurv.optim.kfac.saturation import even_odds
from jaxcurv.optim.kfac.stacks import Stacks
from jaxcurv.optim.kfac.steps import GivenRate, Outputs, Proposal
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
    for scale, slope in (1, 1.0), (np.nan, 1.0), (0, 0.0), (0, 1.0), (4, 1.0):
        state, *found, rise = jax.jit(part.update)(state, batch(scale), slope)
        flags.append(list(map(bool, found)))
    assert_close(rise, 4)
    assert flags == [[True, True], [False, False], [True, False], [True, True], [True, True]]
    assert_close(state.statistics, batch((0.5 * 1 + 4) / 1.5))


def test_the_parts_of_a_batch_forget_as_much_as_a_whole_one(x64):
    running = RunningFactors(decay=0.5)
    state = running.update(running.init(batch(1), float), batch(1), 1.0)[0]
    for _ in range(4):
        state = running.update(state, batch(1e-30), 1.0, 1 / 4)[0]
    assert_close(state.statistics["w"]["g"] * state.weight, 0.5 * G)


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


def damping_of(a, g, given=None, before=None, part=1, linear=()):
    earlier = {"w": Kronecker(a if before is None else before, g)}
    rows = jnp.full(1, 12.0)  # The inputs' share is √(3 / 12).
    roles = Roles(linear=linear)
    evidence = Evidence(earlier, jnp.array(1.0), 1.0, jnp.array(7.0), rows, part, roles, {}, {}, {})
    shifts, damping = Damping(given).choose(STACKS, {"w": Kronecker(a, g)}, 3, evidence)
    return shifts["w"].a[0], shifts["w"].g[0], damping


def test_damping_is_the_one_given_or_follows_the_mean_eigenvalue(x64):
    a = np.diag([1.0, 2.0, 3.0])[None]
    on_a, on_g, damping = damping_of(a, G, lambda count: 2.0 * count)
    assert_close([on_a[0] * on_g[0], damping], [6.0, 6.0])
    on_a, on_g, _ = damping_of(a, G)
    assert_close([on_a, on_g], [np.full(3, 0.5 * 2), [0.25 * np.trace(G[0]) / 2]])
    assert damping_of(a, 0 * G)[2] == 7  # The gradient's length.


def test_only_an_output_layer_is_damped_less_in_a_part_of_a_batch(x64):
    a = np.diag([1.0, 2.0, 3.0])[None]
    usual = damping_of(a, G, part=1 / 4)[2]
    assert_close(damping_of(a, G, part=1 / 4, linear={"w"})[2], usual / 2)
    assert damping_of(a, G, linear={"w"})[2] == damping_of(a, G)[2]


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
    # Each matrix decides for itself, in a stack as beside one.
    both = np.concatenate([old, old])
    stack, alone = invert([both * np.float32([[[1.1]], [[2]]]), 1.1 * old], None, [both, old])
    np.testing.assert_allclose([*stack, *alone], [*old, *old / 2, *old], rtol=1e-6)


def test_factors_that_are_padded_to_one_size_have_their_own_inverses(x64):
    factors = [x @ x.mT for x in (normal(2, 3, 9), normal(1, 7, 9), normal(3, 1, 9))]
    factors[0][1] *= -1
    found = jax.jit(lambda x: invert(x, None))(factors)
    assert [is_sound(x).tolist() for x in found] == [[True, False], [True], [True] * 3]
    for x, inverse in zip(factors, found, strict=True):
        assert_close(inverse[0], np.linalg.inv(x[0]))


def test_the_agreement_is_one_for_equal_gradients_and_zero_for_independent_ones():
    @jax.jit
    def agreements(grads):
        def step(total, pair):
            part, g = Momentum(0.9, 1).at(pair[0]), {"w": pair[1]}
            u = part.smooth(total, g)["w"]
            return part.add(total, g), part.agreement(u @ u, u @ total["w"])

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
    assert (roles.tables, roles.linear) == ({"table"}, {"head", "bias"})


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("each", "separate"),
    [
        (lambda z: ((z - 1) / jnp.arange(1.0, 5)[None]) ** 2, True),
        (lambda z: losses.l2_loss(z[:, 0] - z[:, 1]), False),
        (lambda z: losses.softmax_cross_entropy(z, jnp.ones_like(z) / 4), False),
        (lambda z: losses.l2_loss(z @ jnp.ones((4, 2))), False),
        (lambda z: losses.l2_loss(z - z.mean(1, keepdims=True)), False),
        (lambda z: losses.l2_loss(z.sum(1)), False),
        (lambda z: losses.l2_loss(jnp.where(jnp.eye(7, 4) > 0, z, 0)), True),
        (lambda z: z[:, :2] ** 2 + jax.nn.softplus(z[:, 2:]), True),
        (lambda z: losses.convex(lambda z: jnp.sqrt(1 + jnp.sum(z**2, -1)))(z), False),
    ],
)
def test_outputs_are_separate_where_their_hessian_is_diagonal(each, separate):
    z = np.float32(normal(7, 4))
    hessian = np.einsum("ijik->jk", jax.hessian(lambda z: each(z).sum())(z))
    assert np.allclose(hessian, np.diag(np.diag(hessian))) == separate
    options = Options(lambda w, x: each(x @ w).mean(), "exact_GGN")
    assert bool(Roles.of(options.plan(jnp.ones((3, 4)), (z[:, :3],))).separate) == separate


def _scanned(f, x):
    return jax.lax.scan(lambda _, x: (None, f(x)), None, jnp.stack([x, 2 * x]))[1]


HEADS = {
    "split": lambda w, x: sum(z**2 for z in jnp.split(x @ w, 2, 1)),
    "stacked": lambda w, x: jnp.stack(jnp.unstack(x @ w, axis=1)[::-1], 1) ** 2,
    "padded": lambda w, x: jnp.pad(x @ w, 1) ** 2,
    "picked": lambda w, x: jnp.take_along_axis(x @ w, x.argmax(1, keepdims=True), 1) ** 2,
    "behind a ReLU": lambda w, x: (jax.nn.relu(x @ w) - x[:, :1]) ** 2,
    "behind a softplus": lambda w, x: (x[:, :1] - 5 * jax.nn.softplus(x @ w).T.T - 1e-3) ** 2,
    "behind its formula": lambda w, x: losses.l2_loss(jnp.log1p(jnp.exp(x @ w)) - x[:, :1]),
    "behind an ELU": lambda w, x: optax.huber_loss(jax.nn.elu(x @ w) + 1),
    "behind a clip at zero, in a scan": lambda w, x: _scanned(lambda x: jnp.clip(x @ w, 0), x) ** 2,
    "under a soft cap": lambda w, x: (30 * jnp.tanh(x @ w / 30)) ** 2,
    "clipped far out": lambda w, x: jnp.exp(z := jnp.clip(x @ w, -20, 20)) - x[:, :1] * z,
    "with a clipped log variance": lambda w, x: (
        -norm.logpdf(x[:, :2], (z := x @ w)[:, :2], jnp.exp(z[:, 2:].clip(-9, 4)))
    ),
    "behind a ReLU and a mask": lambda w, x: jnp.where(x[:, :1] > 0, jax.nn.relu(x @ w), 0) ** 2,
    "masked where missing": lambda w, x: jnp.where(jnp.isnan(r := x @ w - x[:, :1]), 0, r) ** 2,
    "with nan_to_num": lambda w, x: jnp.nan_to_num(x @ w - x[:, :1]) ** 2,
    "overwritten": lambda w, x: (x @ w).at[:, 0].set(0) ** 2,
    "in a scan": lambda w, x: _scanned(lambda x: x @ w, x) ** 2,
    "with its loss in a scan": lambda w, x: _scanned(lambda x: losses.l2_loss(x @ w), x),
}


@pytest.mark.parametrize("name", HEADS)
def test_an_output_layer_is_found_however_its_outputs_reach_the_loss(name):
    options = Options(lambda w, x: HEADS[name](w, x).mean())
    roles = Roles.of(options.plan(jnp.ones((3, 4)), (jnp.ones((7, 3)),)))
    assert roles.linear == roles.separate == {"params"}
    assert bool(roles.rectified) == ("behind" in name)


@pytest.mark.parametrize(
    "link",
    [
        jnp.exp,
        jnp.tanh,
        jnp.abs,
        jax.nn.sigmoid,
        jax.nn.hard_tanh,
        lambda z: jax.nn.relu(z).sum(1),
        lambda z: jax.nn.relu(z) @ jnp.ones((4, 2)),
        lambda z: jax.nn.relu(z) * jnp.sin(z),
    ],
)
def test_a_layer_behind_any_other_link_is_no_output_layer(link):
    options = Options(lambda w, x: losses.l2_loss(link(x @ w)).mean())
    assert not Roles.of(options.plan(jnp.ones((3, 4)), (jnp.ones((7, 3)),))).linear


@pytest.mark.parametrize(
    ("link", "linear"),
    [
        (jax.nn.log_softmax, True),
        (lambda z: z - z.max(1, keepdims=True), True),
        (lambda z: jax.nn.log_softmax(z.clip(max=50)[None]).reshape(7, 4), True),
        (lambda z: jax.nn.log_softmax(z, 0), False),
        (lambda z: jax.nn.log_softmax(z.reshape(14, 2)).reshape(7, 4), False),
    ],
)
def test_logits_may_be_shifted_if_all_classes_are_alike(link, linear):
    options = Options(lambda w, x: optax.softmax_cross_entropy(link(x @ w), jnp.eye(7, 4)).mean())
    roles = Roles.of(options.plan(jnp.ones((3, 4)), (jnp.ones((7, 3)),)))
    assert (bool(roles.linear), bool(roles.rectified)) == (linear, False)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda z: jax.ops.segment_sum(z, jnp.arange(7) // 2, 4) ** 2,
        lambda z: jax.lax.reduce_window(z, 0.0, jax.lax.add, (1, 2), (1, 2), "VALID") ** 2,
        lambda z: abs(jnp.fft.rfft(z)) ** 2,
    ],
)
def test_outputs_that_are_summed_or_transformed_are_linear_but_not_separate(mixed):
    options = Options(lambda w, x: mixed(x @ w).mean())
    roles = Roles.of(options.plan(jnp.ones((3, 4)), (jnp.ones((7, 3)),)))
    assert (roles.linear, roles.separate) == ({"params"}, set())


def test_a_recurrent_weight_is_no_output_layer():
    def loss(w, x):
        return losses.l2_loss(jax.lax.scan(lambda h, _: (h @ w, None), x, length=3)[0]).mean()

    assert not Roles.of(Options(loss).plan(jnp.ones((3, 3)), (jnp.ones((7, 3)),))).linear


@pytest.mark.parametrize(
    ("plain", "saturating"),
    [
        (optax.softmax_cross_entropy, 1),
        (optax.sigmoid_binary_cross_entropy, 1),
        (optax.sigmoid_focal_loss, 1),
        (lambda z, y: jnp.exp(z) - y * z, 0),
        (optax.l2_loss, 0),
        (optax.huber_loss, 0),
        (optax.log_cosh, 0),
    ],
)
def test_whether_a_users_own_loss_saturates_is_measured(plain, saturating):
    options = Options(lambda z, y: losses.convex(plain)(z, y).mean(), "exact_GGN")
    plan = options.plan(jnp.ones((7, 5)), (jnp.full((7, 5), 0.2),))
    assert Roles.of(plan).saturating == saturating


def test_the_output_change_is_that_of_the_rows_behind_the_factor(x64):
    rows = normal(9, 3)
    a, g_inverse = rows.T @ rows / 9, np.linalg.inv(G)
    direction = np.linalg.inv(a) @ V @ g_inverse
    expected = np.sqrt(np.sum((rows @ direction[0]) ** 2) / 9)
    assert_close(squared_output_change(direction, V, g_inverse).sum(), expected**2)
    assert_close(squared_outputs(a[None], direction).sum(), expected**2)


def rates(rule, loss=1.0, rows=4.0, saturating=0, linear=(), scored=False, **given):
    """A rule's answer for one matrix, at a gain of 1, a momentum of 0.9 and a first loss of 1."""
    numbers = {"length": 1.0, "quadratic": 1e-6, "weights": 0.0}
    outputs, terms = given.pop("outputs", (0.0, 1e-9, 1.0)), given.pop("terms", 1)
    proposal = Proposal(
        count=jnp.array(100),
        feedback=Feedback(*jnp.array([1.0, loss, 1.0])),
        newton=jnp.array(1 - 0.9),
        outputs=lambda: Outputs(*jnp.array(outputs)[:, None]),
        agreement=given.pop("agreement", 0.0),
        carried=jnp.array(given.pop("carried", 1.0)),
        last_rate=jnp.array(given.pop("last_rate", 0.0)),
        orthogonal=np.full(1, given.pop("orthogonal", False)),
        **{k: jnp.full(1, x) for k, x in (numbers | given | {"rows": rows}).items()},
    )
    roles = Roles(linear=frozenset(linear), terms=terms, scored=scored, saturating=saturating)
    return rule.for_roles(roles).rates(STACKS, roles, proposal)


def chosen(trust_radius=None, norm_constraint=None):
    return ChosenRate(1.0, trust_radius, norm_constraint)


def rate(rule=None, **case):
    return rates(rule or chosen(), **case).blocks.item()


def test_with_no_other_bound_a_steady_gradient_takes_newtons_step(x64):
    free = chosen(math.inf, math.inf)
    assert_close(rate(free) * sum(0.9**i for i in range(300)), 1, 1e-6)
    assert rate(free, orthogonal=True) == pytest.approx(rate(free, scored=True))
    assert rate(free, orthogonal=True) > rate(free) > rate(free, linear="w", rows=1.0)


@pytest.mark.parametrize("make", [chosen, functools.partial(GivenRate, 2.0)])
def test_a_step_ends_on_a_given_bound(x64, make):
    assert_close(rate(make(math.inf, 0.04), quadratic=100.0) ** 2 * 100, 0.04)
    # New weights have two columns of length 1.
    assert_close(rate(make(0.01, math.inf), length=7.0) * 7, 0.01 * math.sqrt(2))


def test_a_step_never_predicts_more_change_than_the_loss_that_is_left(x64):
    for loss in 1e-6, 1e-3, 1.0, 1e3:
        assert 0 < rate(chosen(math.inf), loss=loss, quadratic=1e6) ** 2 * 1e6 <= loss * (1 + 1e-9)


def test_the_radius_follows_the_batchs_noise_and_the_weights_size(x64):
    small, large, huge, whole = (rate(length=1e3, rows=n) for n in (4.0, 16.0, 1e4, 1e6))
    assert_close([large, huge], [2 * small, whole])
    assert_close(rate(length=1e3, rows=32.0, agreement=1.0), whole)
    assert_close(rate(length=1e3, weights=200.0), 2 * rate(length=1e3, weights=100.0))


def test_only_a_loss_that_saturates_slows_down_as_it_is_fitted(x64):
    def ratio(share):
        late, early = (rate(length=1e3, loss=x, saturating=share) for x in (1e-4, 1e-2))
        return late / early

    assert_close([ratio(0), ratio(0.5), ratio(1)], [1, 0.1**0.5, 0.1])


def test_an_output_layer_is_bounded_in_the_outputs_own_units(x64):
    def moved(size=0.0, change=1e6, curvature=1.0, **case):
        return change * rate(linear="w", outputs=(size, change, curvature**0.5), **case)

    assert_close([moved(change=1e9), moved(length=1e9)], [moved()] * 2)
    # Outputs in units a thousand times as small have a millionth of the curvature.
    assert_close(moved(curvature=1e-6), 1000 * moved())
    assert_close(moved(size=1e3), 10 * moved(size=1e2))
    # Below a whole batch, the radius falls with the rows and the unit makes up for it.
    assert_close([moved(rows=1.0), moved(rows=128.0)], [moved(rows=32.0), 2 * moved(rows=32.0)])
    assert moved() < 1 and moved(curvature=0.0) == 1e6 * rate(linear="w")


def test_shrinking_offsets_the_growth_from_a_noisy_step(x64):
    found = rates(chosen(), rows=1.0, length=1e3)
    moved = found.blocks * 1e3 / math.sqrt(2)
    assert 0.5 * moved**2 < found.shrinking <= moved**2
    for case in {"linear": "w"}, {"rows": 1e6}:
        assert rates(chosen(), **case).shrinking == 0
    few, many = (rates(chosen(), rows=1e6, saturating=1, terms=n).shrinking for n in (1, V.size))
    assert few > many == 0
    assert rates(chosen(0.01)).shrinking is rates(chosen(), scored=True).shrinking is None


def test_the_damping_falls_with_a_squared_error_and_outlasts_a_cross_entropys_curvature():
    def scale(recent, saturating):
        roles = Roles(saturating=saturating)
        return chosen().damping_scale(roles, Feedback(*jnp.float32([2, recent, 1])))

    assert scale(2, 0) == scale(2, 1) == scale(50, 1) == 1
    assert_close(
        [scale(1e-4, 0) / scale(1e-2, 0), scale(1e-4, 1) / scale(1e-2, 1)], [0.01, 100], 1e-5
    )
    assert np.isfinite(scale(0, 1))


def test_steady_gradients_count_against_a_fall_in_curvature_unless_the_batch_is_small():
    def left(gain, terms):
        roles = Roles(terms=terms, saturating=1)
        return chosen().curvature_left(roles, Feedback(*jnp.float32([1, 1e-3, gain])))

    assert_close([left(0.5, 1000), left(9, 32), left(9, 1000)], [0.01, 0.01, 0.03], 1e-5)


def test_even_odds_are_the_cross_entropies_at_outputs_of_zero():
    def softmax(z):
        return 3 * losses.softmax_cross_entropy_with_integer_labels(z, np.zeros(4, int)).mean()

    def both(z):
        return softmax(z) + losses.sigmoid_binary_cross_entropy(z, np.ones((4, 5), "f")).sum()

    for loss_fn in softmax, both:
        model = Options(loss_fn).plan(np.ones((4, 5), "f"), ()).model
        assert_close(even_odds(model.marks, model.weights()), loss_fn(jnp.zeros((4, 5))), 1e-6)


def test_a_first_loss_counts_as_even_odds_at_most_as_far_as_it_saturates(x64):
    def scale(loss, saturating):
        roles = Roles(saturating=saturating)
        return chosen().loss_scale(jnp.array(loss), roles, jnp.array(2.0))

    assert_close([scale(200.0, share) for share in (0, 0.5, 1)], [200, 20, 2])
    assert scale(0.5, 1) == 0.5 and scale(0.0, 0) == 0


def test_only_the_rows_of_very_small_inputs_count_less_in_the_chosen_radius():
    inverse = jnp.diag(jnp.array([2.0, 20.0, 2e6, 2e8]))[None]
    usual, smaller, tiny, tinier = chosen().row_weights(inverse, np.False_).ravel()
    assert usual == smaller == 1 and tiny == pytest.approx(100 * tinier)
    assert chosen(trust_radius=0.1).row_weights(inverse, np.True_) == 1


def test_a_small_batchs_output_layer_regains_its_rate_slowly_after_a_leap(x64):
    steady = {"linear": "w", "agreement": 1.0}
    free, noisy = rate(**steady), rate(linear="w")
    leap = rates(chosen(), **steady, carried=0.01, quadratic=100.0)
    assert leap.held < free / 4
    assert rates(chosen(), **steady, carried=0.05, quadratic=100.0).held == pytest.approx(free)
    later = rates(chosen(), **steady, last_rate=leap.held)
    assert leap.held < later.blocks.item() < 1.5 * leap.held
    assert later.held == pytest.approx(later.blocks.item())
    assert later.learning_rate == rates(chosen(), **steady).learning_rate
    # It is never held below the rate for mere noise.
    assert rate(**steady, last_rate=1e-20) == pytest.approx(noisy, rel=0.2)


@pytest.mark.parametrize("case", [{"rows": 32.0}, {"carried": 0.05}, {"rule": chosen(None, 1.0)}])
def test_a_whole_batch_a_leap_and_a_given_bound_are_not_held(x64, case):
    steady = {"linear": "w", "agreement": 1.0} | case
    assert rate(**steady, last_rate=1e-20) == rate(**steady)


def test_a_batch_picked_for_its_gradient_leaves_the_recent_loss():
    before, (loss, ratio) = Feedback(*jnp.array([8.0, 1.0, 1.0])), jnp.array([5.0, 1.0])
    found = [before.after_loss(loss, ratio, loss, 1, picked) for picked in (False, True)]
    assert [x.recent_loss for x in found] == [5, 1]
