"""A plain loss acts as its marked twin does, and what is not one is told so."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn
from jax.sharding import PartitionSpec

import jaxcurv
from jaxcurv._estimation.modes import MODES
from jaxcurv._tracing.terms import patterns
from tests import spellings
from tests.dense_answers import arrays, assert_close, jacobian, normal
from tests.spellings import CASES, SPELLINGS

pytestmark = pytest.mark.usefixtures("x64")
DATA, PARAMS, KEY = spellings.data(), arrays(b=(5,), v=(5, 3), w=(4, 5)), jax.random.key(0)
# One spelling of each kind comes first, for the quick run.
CASES = sorted(CASES, key=lambda case: case[1])


def model(p, x):
    return jnp.tanh(x @ p["w"] + p["b"][None]) @ p["v"]


def loss_of(head, decay=0.1):
    return lambda p, d: head(model(p, d.x), d) + decay * jnp.sum(p["w"] ** 2)


def terms_of(loss_fn, *args):
    return jaxcurv.describe(loss_fn, *(args or (PARAMS, DATA))).terms


@functools.cache
def products(head):
    def compute(p, d):
        f = loss_of(head)
        return jaxcurv.ggn(f, p, d) @ p, jaxcurv.fisher(f, p, d, mode="empirical") @ p

    return jax.jit(compute)(PARAMS, DATA)


@pytest.mark.slow_after(len(SPELLINGS))
@pytest.mark.parametrize(("name", "number"), CASES)
def test_a_plain_spelling_has_the_curvature_and_the_labels_of_its_twin(name, number):
    twin, plain = SPELLINGS[name][0], SPELLINGS[name][number]
    for found, expected in zip(products(plain), products(twin), strict=True):
        assert_close(found, expected, 1e-7)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["softmax", "squares", "sigmoid", "squares in a scan"])
def test_factors_are_the_twins_in_every_mode(name):
    @functools.partial(jax.jit, static_argnums=0)
    def factors(head):
        estimators = (jaxcurv.fisher_estimator(loss_of(head), mode.name) for mode in MODES)
        return [f(PARAMS, DATA, key=KEY).factors.blocks for f in estimators]

    assert_close(factors(SPELLINGS[name][1]), factors(SPELLINGS[name][0]))


@pytest.mark.parametrize("name", ["huber", "poisson"])
def test_a_loss_with_no_sampler_draws_gradients_of_its_curvature(name):
    loss_fn = loss_of(SPELLINGS[name][1])
    found = jaxcurv.fisher(loss_fn, PARAMS, DATA, mode="gradients", key=KEY, num_samples=4000)
    assert_close(found @ PARAMS, products(SPELLINGS[name][0])[0], 0.06)


def train(build, loss_fn, steps=5, params=PARAMS, data=DATA):
    tx = build(loss_fn, (data,))

    def step(carry, _):
        p, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(p, data), state, p, loss_args=(data,))
        return (optax.apply_updates(p, updates), state), None

    return lax.scan(step, (params, tx.init(params)), length=steps)[0][0]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["softmax", "squares", "sigmoid"])
@pytest.mark.parametrize("build", [jaxcurv.natural_gradient, jaxcurv.kfac])
def test_optimizers_take_the_twins_steps(build, name):
    assert_close(*(train(build, loss_of(head)) for head in SPELLINGS[name][1::-1]), 1e-7)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", [x for x in SPELLINGS if x != "several terms"])
def test_a_posterior_is_the_twins(name):
    twin, plain = (jaxcurv.laplace(loss_of(x), PARAMS, DATA) for x in SPELLINGS[name][:2])
    assert_close(plain.curvature.to_dense(), twin.curvature.to_dense(), 1e-7)
    assert plain.count == pytest.approx(twin.count)
    if "exposure" not in name:  # The twin's has `counts · log(exposure)` too.
        assert_close(plain.loss, twin.loss)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["softmax", "squares"])
def test_replicas_average_their_plain_losses(name):
    estimate = functools.partial(jaxcurv.fisher_estimator, mode="empirical")
    expected = estimate(loss_of(SPELLINGS[name][0]))(PARAMS, DATA).factors.to_dense()
    each = estimate(loss_of(SPELLINGS[name][1]), axis_name="i")
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec(), PartitionSpec("i")), "out_specs": PartitionSpec()}
    found = jax.jit(jax.shard_map(lambda p, d: each(p, d).factors, mesh=mesh, **specs))
    assert_close(found(PARAMS, DATA).to_dense(), expected)


def test_vmap_leaves_the_examples_where_they_are_found():
    def loss_fn(w, x, square=jnp.square):
        return jax.vmap(lambda x: square(jnp.tanh(w @ x)).sum())(x).mean()

    w, twin = normal(3, 4), functools.partial(loss_fn, square=jaxcurv.losses.squared_error)
    assert_close(*(jaxcurv.fisher(f, w, DATA.x, mode="empirical") @ w for f in (loss_fn, twin)))


def test_a_mark_chooses_the_terms_of_the_factors_but_not_those_of_a_fit():
    def loss_fn(w, x):
        return jaxcurv.losses.l2_loss(x[:2] @ w, np.ones(2)).sum() + jnp.sum((x[2:] @ w) ** 2) / 2

    x = DATA.x
    assert_close(jaxcurv.ggn(loss_fn, x[0], x).to_dense(), x[:2].T @ x[:2])
    assert_close(jaxcurv.laplace(loss_fn, x[0], x).curvature.to_dense(), x.T @ x)
    assert [row["curvature"][:3] for row in terms_of(loss_fn, x[0], x)] == ["yes", "no:"]


def test_describe_lists_each_term_with_its_kind_and_its_count():
    def loss_fn(p, d):
        z = model(p, d.x)
        entropy = optax.softmax_cross_entropy_with_integer_labels(z, d.labels)
        decay = sum(jnp.sum(x**2) for x in p.values())
        boundary = jnp.mean(model(p, DATA.x[:2]) ** 2)
        return (
            entropy @ d.mask / d.mask.sum() + jnp.sum(z**2) / 7 + abs(z).mean() + decay + boundary
        )

    found = [(x["term"], x["kind"], x["count"], x["curvature"][:3]) for x in terms_of(loss_fn)]
    assert sorted(found) == [
        ("`abs`", "other", "the batch's length", "no:"),
        ("softmax_cross_entropy", "recognised", "the sum of its weights", "yes"),
        ("squared_error", "recognised", "its own length", "yes"),
        ("squared_error", "recognised", "none", "yes"),
        ("weight decay", "recognised", "none", "no:"),
    ]


PENALTIES = {
    "decay": lambda p: optax.global_norm(p) ** 2,
    "toward a start": lambda p: jnp.sum((p["w"] - PARAMS["w"] - 1) ** 2),
    "smoothness": lambda p: jnp.sum(jnp.diff(p["b"]) ** 2),
    "constraint": lambda p: (p["b"].sum() - 1) ** 2,
    "orthogonality": lambda p: jnp.sum((p["v"].T @ p["v"] - jnp.eye(3)) ** 2),
}
DATA_TERMS = {
    "boundary": lambda p: jnp.sum(model(p, jnp.zeros((1, 4))) ** 2),
    "closed over": lambda p: jnp.sum((DATA.x[:2] @ p["w"] - 1) ** 2),
    "a mean of data": lambda p: jnp.sum((p["b"][0] - DATA.weights) ** 2),
}


@pytest.mark.parametrize("name", PENALTIES | DATA_TERMS)
def test_a_penalty_gives_no_factors_and_data_that_are_closed_over_do(name):
    def loss_fn(p, d):
        return jnp.mean(model(p, d.x) ** 2) + (PENALTIES | DATA_TERMS)[name](p)

    expected = "no: it is a penalty" if name in PENALTIES else "yes"
    assert [x["curvature"].startswith(expected) for x in terms_of(loss_fn)][1:] == [True]


UNKNOWN = {
    "abs": lambda z, d: abs(z - d.y).mean(),
    "sqrt": lambda z, d: jnp.sqrt(abs(z))[:, 0].mean(),
    "max": lambda z, d: jnp.maximum(1 - z * d.y, 0).mean(),
    "exp": lambda z, d: jnp.mean(jnp.exp(z) * d.y),
    "integer_pow": lambda z, d: -jnp.mean(z**2),
    "log": lambda z, d: -nn.logsumexp(z, 1).mean(),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_loss_with_no_known_term_is_told_its_last_operation_and_its_callers_remedy(name):
    loss_fn = loss_of(UNKNOWN[name])
    with pytest.raises(ValueError, match=rf"ends in `{name}`.*identity_loss and pass mode="):
        jaxcurv.scale_by_kfac(loss_fn, (DATA,)).init(PARAMS)
    for call in (
        lambda: jaxcurv.natural_gradient(loss_fn, (DATA,)).init(PARAMS),
        lambda: jaxcurv.minimize(loss_fn, PARAMS, DATA),
        lambda: jaxcurv.laplace(loss_fn, PARAMS, DATA),
    ):
        with pytest.raises(ValueError, match=rf"ends in `{name}`.*losses.convex") as caught:
            call()
        assert "identity_loss" not in str(caught.value)


@pytest.mark.parametrize("build", [jaxcurv.kfac, jaxcurv.natural_gradient])
def test_reinforce_with_signed_returns_is_sent_to_score_function(build):
    def reinforce(z, d):
        return -jnp.mean(spellings.picked(nn.log_softmax(z), d) * (d.weights - d.weights.mean()))

    with pytest.raises(ValueError, match=r"negative weight.*score_function"):
        build(loss_of(reinforce), (DATA,)).init(PARAMS)


def test_an_other_term_of_the_same_logits_keeps_its_hessian_and_spoils_no_label():
    def head(z, d):
        logs = nn.log_softmax(z)
        return -spellings.picked(logs, d).sum() + 0.1 * jnp.sum(jnp.exp(logs) * logs)

    def loss_fn(w, d):
        return head(d.x @ w, d)

    w = normal(4, 3)
    dense = jacobian(lambda w: jax.grad(loss_fn)(w, DATA).ravel(), w)
    post = jaxcurv.laplace(loss_fn, w, DATA)
    assert_close(post.curvature.to_dense(), dense)
    assert_close(post.loss, spellings.entropy(DATA.x @ w, DATA).sum())


def test_verify_finds_a_term_that_is_taken_for_another(monkeypatch):
    loss_fn = loss_of(lambda z, d: jnp.mean(z**4) + SPELLINGS["sigmoid"][6](z, d))
    jaxcurv.describe(loss_fn, PARAMS, DATA, verify=True)
    monkeypatch.setattr(patterns, "_squared", lambda editor, node: node.op.inputs[0])
    monkeypatch.setitem(patterns.PATTERNS, "mul", ())
    monkeypatch.setitem(patterns.PATTERNS, "add", ())
    with pytest.raises(ValueError, match="recognised terms do not rebuild"):
        jaxcurv.describe(functools.partial(loss_fn), PARAMS, DATA, verify=True)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("rows", [3, 6])
@pytest.mark.parametrize("build", [jaxcurv.natural_gradient, jaxcurv.kfac])
def test_a_strong_penalty_adds_its_curvature(build, rows):
    x, y = DATA.x[:rows] * [1, 1e-3, 1, 1e-2], DATA.y[:rows, 0]

    def loss_fn(w, d):
        return jnp.mean((d[0] @ w - d[1]) ** 2) + 50 * w @ w

    best = np.linalg.solve(x.T @ x / rows + 50 * np.eye(4), x.T @ y / rows)
    steps = 5 if build is jaxcurv.natural_gradient else 150
    assert_close(train(build, loss_fn, steps, np.ones(4), (x, y)), best, 1e-3)
