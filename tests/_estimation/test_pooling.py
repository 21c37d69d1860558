"""A `Dataset` gives what its batches would give if they were joined. What mixes a batch's examples
is averaged over them, and what neither serves is an error with a remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcurv
from jaxcurv import Dataset, spectrum
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")
X, W, KEY = normal(9, 3, 2), normal(2), jax.random.key(0)


def by_time(x, m):
    return jax.lax.scan(lambda total, row: (total + row.mean(), None), 0.0, x.T)[0]


def carried(x, m):
    def add(sums, rows):
        return (sums[0] + rows[0] @ rows[1], sums[1] + rows[1].sum()), None

    return jnp.divide(*jax.lax.scan(add, (0.0, 0.0), (x.T, 1.0 * m.T))[0])


def counted(m):
    classes = 1 * m
    return (1 / jnp.bincount(classes.ravel(), length=2))[classes]


def root(x, m):
    return jnp.sqrt(x.mean())


# Of losses `x` and a mask `m`, both `(examples, positions)`.
MEANS = {
    "mean": lambda x, m: x.mean(),
    "mean of sums": lambda x, m: x.sum(1).mean(),
    "mean of means": lambda x, m: x.mean(1).mean(),
    "reciprocal and constant": lambda x, m: x.sum() * (1 / len(x)) / 3.0,
    "divided first": lambda x, m: (x / len(x)).sum(),
    "time-major": lambda x, m: x.T.mean(1).sum(),
    "under scan": by_time,
    "ensemble": lambda x, m: jax.vmap(lambda c: (c * x).mean())(jnp.arange(3.0)).mean(),
    "mean with zeros": lambda x, m: (x * m).mean(),
    "masked": lambda x, m: (x * m).sum() / m.sum(),
    "masked, guarded": lambda x, m: jnp.where(m, x, 0).sum() / jnp.maximum(m.sum(), 1),
    "masked, with epsilon": lambda x, m: (x * m).sum() / (m.sum() + 1e-14),
    "masked, by a reciprocal": lambda x, m: (x * m).sum() * (1 / m.sum()),
    "masked, by means": lambda x, m: (x * m).mean() / (1.0 * m).mean(),
    "normalised mask": lambda x, m: (x * (m / m.sum())).sum(),
    "dot with a mask": lambda x, m: x.ravel() @ (1.0 * m).ravel() / m.sum(),
    "where": lambda x, m: x.mean(where=m),
    "average": lambda x, m: jnp.average(x, weights=0.5 + m),
    "masked in each example": lambda x, m: ((x * m).sum(1) / (1 + m.sum(1))).mean(),
    "nanmean": lambda x, m: jnp.nanmean(jnp.where(m, x, jnp.nan)),
    "all but the padding": lambda x, m: (x * m).sum() / (m.size - (~m).sum()),
    "the share that is not padding": lambda x, m: (x * m).mean() / (1 - (1.0 * ~m).mean()),
    "above a threshold": lambda x, m: (x * (x > 0.01)).sum() / (x > 0.01).sum(),
    "hardest of each example": lambda x, m: jax.lax.top_k(x, 2)[0].mean(),
    "masked, under scan": carried,
    "tokens and sequences": lambda x, m: ((x * m).sum() + x[:, 0].sum()) / (m.sum() + len(x)),
    "two terms": lambda x, m: x.mean() + 0.1 * x[:, 0].mean(),
}
# Each term has a count of its own, or none.
TERMS = {
    "two counts": lambda x, m: x.mean() + (x * m).sum() / m.sum(),
    "sum": lambda x, m: x.sum(),
    "scaled sum": lambda x, m: x.sum() / 3,
    "sum of means": lambda x, m: x.mean(1).sum(),
    "mean and sum": lambda x, m: x.mean() + x.sum(),
    "unbiased": lambda x, m: x.sum() / (len(x) - 1),
    "smoothed count": lambda x, m: (x * m).sum() / (m.sum() + 1),
    "masked in each column": lambda x, m: ((x * m).sum(0) / (1e-9 + m.sum(0))).mean(),
    "root of the count": lambda x, m: (x * m).sum() / jnp.sqrt(m.sum()),
    "times a root of the count": lambda x, m: x.mean() * jnp.sqrt(m.sum()),
    "in a branch": lambda x, m: jax.lax.cond(m.any(), lambda: x.sum() / m.sum(), lambda: 0.0),
}
MIXED = {
    "batch norm": lambda x, m: (jax.nn.standardize(x, 0) * m).mean(),
    "counted classes": lambda x, m: jnp.average(x, weights=counted(m)),
    "pairs": lambda x, m: (x @ x.T).mean(),
    "hardest of the batch": lambda x, m: jax.lax.top_k(x.ravel(), 2)[0].mean(),
    "over the variance": lambda x, m: x.mean() / (1.0 * m).var(),
    "over the maximum": lambda x, m: (x * m / m.sum(1).max()).mean(),
    "softmax over examples": lambda x, m: x[:, 0] @ jax.nn.softmax(1.0 * m.sum(1)),
    "trimmed": lambda x, m: jnp.sort(x, 0)[:-1].mean(),
}
MASK = np.arange(3) < np.array([3, 1, 2, 3, 3, 1, 1, 1, 2])[:, None]


def loss_of(reduce, marked=True):
    each = jaxcurv.losses.l2_loss if marked else lambda x: x**2 / 2
    return lambda w, x, m: reduce(each(x @ w), m) + 0.1 * w @ w


def split(mask, cuts):
    return Dataset(list(zip(np.split(X, cuts), np.split(mask, cuts), strict=True)))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", MEANS)
def test_each_spelling_of_a_mean_pools(name):
    for loss_fn in loss_of(MEANS[name]), loss_of(MEANS[name], marked=False):
        expected = jax.jit(jax.hessian(loss_fn))(W, X, MASK) @ W
        assert_close(jaxcurv.hessian(loss_fn, W, split(MASK, [3, 8])) @ W, expected, 1e-7)


def estimate(loss_fn, *data):
    out = jaxcurv.fisher_estimator(loss_fn, "exact")(W, *data)
    return out.loss, out.grads, out.factors.to_dense()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", TERMS)
def test_each_term_pools_by_its_own_count(name):
    loss_fn, data = loss_of(TERMS[name], marked=False), split(MASK, [3, 7])
    assert_close(data.pool(loss_fn, W), jax.jit(loss_fn)(W, X, MASK))
    expected = jax.jit(jax.hessian(loss_fn))(W, X, MASK) @ W
    assert_close(jaxcurv.hessian(loss_fn, W, data) @ W, expected)
    assert_close(estimate(loss_fn, data), estimate(loss_fn, X, MASK))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", MIXED)
def test_what_mixes_a_batchs_examples_is_averaged_over_the_batches(name):
    loss_fn = loss_of(MIXED[name])
    both = jax.jit(lambda *batch: (loss_fn(W, *batch), jax.hessian(loss_fn)(W, *batch) @ W))
    each = [(len(x) / 9, both(x, m)) for x, m in split(MASK, [4])._batches]
    expected = [sum(share * found[i] for share, found in each) for i in range(2)]
    data = split(MASK, [4])
    assert_close([data.pool(loss_fn, W), jaxcurv.hessian(loss_fn, W, data) @ W], expected)


def test_a_term_that_reads_no_batch_counts_once_or_by_the_whole_count():
    def loss_fn(w, x, m):
        boundary = jnp.sum((X[0] @ w) ** 2)
        return (jnp.sum((x @ w) ** 2) + 2 * w @ w) / len(x) + jnp.sum((x[:, 0] @ w) ** 2) + boundary

    data = split(MASK, [3, 8])
    expected = jax.jit(jax.hessian(loss_fn))(W, X, MASK) @ W
    assert_close(jaxcurv.hessian(loss_fn, W, data) @ W, expected)
    assert_close(jaxcurv.ggn(loss_fn, W, data) @ W, expected - 4 * W / 9)
    assert_close(jax.jit(lambda w: jaxcurv.hessian(loss_fn, w, data) @ w)(W), expected)


def test_a_reduction_that_is_given_holds():
    batches, each = split(MASK, [3])._batches, (X @ W) ** 2 / 2
    added = Dataset(batches, reduction="sum").pool(loss_of(MEANS["mean"]), W)
    assert_close(added, each[:3].mean() + each[3:].mean() + 0.1 * W @ W)
    averaged = Dataset(batches, reduction="mean").pool(loss_of(TERMS["sum"]), W)
    assert_close(averaged, (each[:3].sum() + 2 * each[3:].sum()) / 3 + 0.1 * W @ W)


def test_time_major_batches_join_along_their_examples():
    def loss_fn(w, x):
        step = lambda h, x: (jnp.tanh(h + x @ w), jnp.mean(h**2))  # noqa: E731
        return jax.lax.scan(step, jnp.zeros(x.shape[1]), x)[1].sum()

    x = X.swapaxes(0, 1)
    found = jaxcurv.hessian(loss_fn, W, Dataset([x[:, :4], x[:, 4:]])) @ W
    assert_close(found, jax.jit(jax.hessian(loss_fn))(W, x) @ W)


def test_a_function_that_takes_one_length_only_is_still_seen_to_be_a_mean():
    def loss_fn(w, x, m):
        return jnp.mean((x.reshape(9, 2) @ w) ** 2)

    rows = X.reshape(-1, 2)
    assert_close(jaxcurv.ggn(loss_fn, W, split(MASK, [3, 6])) @ W, 2 * rows.T @ rows @ W / 27)


def test_a_squared_norm_is_a_sum():
    def loss_fn(w, x, m):
        return jnp.linalg.norm(x @ w) ** 2 / len(x)

    data = split(MASK, [3, 7])
    assert_close(data.pool(loss_fn, W), loss_fn(W, X, MASK))
    assert_close(jaxcurv.hessian(loss_fn, W, data) @ W, jax.grad(loss_fn)(W, X, MASK))


def dice(w, x, m):
    p = jax.nn.sigmoid(x @ w)
    return -2 * (p * m).sum() / (p.sum() + m.sum())


def learned_weights(w, x, m):
    return jnp.average(jaxcurv.losses.l2_loss(x @ w), weights=jnp.exp(x[..., 0] * w[0]))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss_fn", [loss_of(root), dice, learned_weights])
def test_a_function_of_means_pools_its_value_and_its_estimate_but_no_hessian(loss_fn):
    data = split(MASK, [3, 6])
    assert_close(data.pool(loss_fn, W), loss_fn(W, X, MASK))
    if loss_fn is not dice:
        assert_close(estimate(loss_fn, data), estimate(loss_fn, X, MASK))
    with pytest.raises(ValueError, match=r"function of means.*batch_size="):
        jaxcurv.hessian(loss_fn, W, data) @ W
    with pytest.raises(ValueError, match=r"do not pool.*fisher_estimator"):
        data.pool(jax.grad(loss_fn), W)
    assert_close(split(MASK, []).pool(jax.grad(loss_fn), W), jax.grad(loss_fn)(W, X, MASK))


def test_metrics_that_are_functions_of_means_or_extremes_are_those_of_all_the_data():
    def loss_fn(w, x, m):
        loss = jnp.mean((x @ w) ** 2, where=m)
        return loss, {"perplexity": jnp.exp(loss), "worst": abs(x @ w).max(), "tokens": m.sum()}

    out = jaxcurv.fisher_estimator(loss_fn, "exact", has_aux=True)(W, split(MASK, [3, 8]))
    assert_close((out.loss, out.aux), loss_fn(W, X, MASK))


def test_terms_with_two_counts_need_more_than_an_iterator():
    with pytest.raises(ValueError, match="a pass of their own"):
        estimate(loss_of(TERMS["two counts"]), Dataset(iter(split(MASK, [3])._batches)))


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_batches_of_as_many_graphs_count_alike_whatever_their_nodes(scale):
    def loss_fn(w, nodes, graphs):
        return scale * jaxcurv.losses.l2_loss(nodes @ w).sum() / len(graphs)

    nodes = X[:, 0]
    data = Dataset([(nodes[:3], np.ones(4)), (nodes[3:], np.ones(4))])
    assert_close(jaxcurv.ggn(loss_fn, W, data) @ W, scale * nodes.T @ nodes @ W / 8)


def test_a_compiled_pass_raises_too():
    pool = jax.jit(lambda w: split(MASK, [3, 6]).pool(jax.grad(loss_of(root)), w))
    with pytest.raises(Exception, match="do not pool"):
        pool(W).block_until_ready()


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(
    st.lists(st.sampled_from([*MEANS, *TERMS]), min_size=1, max_size=2),
    st.lists(st.integers(1, 3), min_size=9, max_size=9),
    st.sampled_from([[3, 6], [4, 7], [2], [7]]),
)
def test_sums_of_terms_give_the_joined_estimate_and_their_own_gradient_is_that_or_an_error(
    names, lengths, cuts
):
    loss_fn = loss_of(lambda x, m: sum((MEANS | TERMS)[name](x, m) for name in names))
    mask = np.arange(3) < np.array(lengths)[:, None]
    assert_close(estimate(loss_fn, split(mask, cuts)), estimate(loss_fn, X, mask), 1e-7)
    try:
        found = split(mask, cuts).pool(jax.value_and_grad(loss_fn), W)
    except ValueError as error:
        assert "do not pool" in str(error) and not (len(names) == 1 and names[0] in MEANS)
    else:
        assert_close(found, jax.jit(jax.value_and_grad(loss_fn))(W, X, mask), 1e-7)


def test_each_metric_has_its_own_count():
    def f(w, x, m):
        errors = jaxcurv.losses.l2_loss(x @ w)
        metrics = (
            (1.0 * (x > 0)).mean(),
            x.mean(0),
            jnp.sum(x[..., 0] * ~m) / jnp.maximum((~m).sum(), 1),
        )
        return (errors * m).sum() / m.sum(), 0.5, errors.mean(), metrics

    assert_close(split(MASK, [3, 5]).pool(f, W), jax.jit(f)(W, X, MASK), 1e-7)


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("which", [0, 1])
def test_a_gradient_is_not_weighed_by_a_metric_that_was_dropped(marked, which):
    losses = [loss_of(MEANS[name], marked) for name in ("masked", "mean")]
    f = jax.grad(lambda *args: [loss_fn(*args) for loss_fn in losses][which])
    assert_close(split(MASK, [3, 7]).pool(f, W), jax.jit(f)(W, X, MASK))


@pytest.mark.parametrize("marked", [False, True])
def test_a_result_is_not_weighed_by_a_mask_that_does_not_divide_it(marked):
    masked, plain = (loss_of(MEANS[name], marked) for name in ("masked", "mean"))

    def f(w, x, m):
        grads = [
            jax.grad(g)(w, x, y) for g, y in [(plain, m), (masked, m), (masked, m[:, ::-1] | m)]
        ]
        return masked(w, x, m), x[:, 0].T @ x[:, 0] / len(x), grads

    assert_close(split(MASK, [3, 7]).pool(f, W), jax.jit(f)(W, X, MASK))


def test_examples_of_other_lengths_count_alike_if_each_takes_its_own_mean():
    batches = [(X[:3], MASK[:3]), (X[3:, :2], MASK[3:, :2])]
    each = np.concatenate([np.mean((x @ W) ** 2 / 2, 1) for x, _ in batches])
    found = Dataset(batches).pool(loss_of(MEANS["mean of means"]), W)
    assert_close(found, each.mean() + 0.1 * W @ W)


def each(w, x, y):
    return jaxcurv.losses.l2_loss(x @ w, y)


def mean(w, x, y):
    return each(w, x, y).mean()


class Loader:
    def __init__(self, make):
        self.make, self.rng = make, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.make(self.rng))


POINTS, TARGETS = X[:, 0], np.arange(9.0)


def shuffled(count):
    return Loader(
        lambda rng: [(POINTS[i], TARGETS[i]) for i in rng.permutation(9)[:count].reshape(-1, 3)]
    )


def test_examples_are_numbered_only_if_the_loader_keeps_their_order():
    options = {"curvature": jaxcurv.ekfac(mean, W, POINTS, TARGETS), "damping": 0.1}
    for count in 9, 6:
        with pytest.raises(ValueError, match="Turn off shuffling"):
            jaxcurv.self_influence(each, W, Dataset(shuffled(count)), **options)
    augmented = Loader(lambda rng: [(POINTS + 1e-12 * rng.normal(size=(9, 2)), TARGETS)])
    expected = jaxcurv.self_influence(each, W, (POINTS, TARGETS), **options)
    assert_close(jaxcurv.self_influence(each, W, Dataset(augmented), **options), expected)


def test_ekfac_takes_a_loader_that_shuffles_and_drops():
    second = np.random.default_rng(0)
    rows = POINTS[[second.permutation(9) for _ in range(2)][1][:6]]
    assert_close(jaxcurv.ekfac(mean, W, Dataset(shuffled(6))).trace(), np.sum(rows**2) / 6)


def test_a_second_operator_does_not_make_the_first_forget():
    op = jaxcurv.ggn(mean, W, data := Dataset(shuffled(6)))
    op @ W
    jaxcurv.ggn(mean, W, data)
    with pytest.raises(ValueError, match="other examples"):
        op @ W


@pytest.mark.slow
def test_loops_that_are_not_traced_read_the_data_outside_callbacks(monkeypatch):
    monkeypatch.delattr(jax, "pure_callback")
    op, dense = jaxcurv.ggn(mean, W, Dataset(shuffled(9))), POINTS.T @ POINTS / 9
    assert_close(op.to_dense(), dense)
    assert_close(spectrum.solve(op, W, 0.1).x, np.linalg.solve(dense + 0.1 * np.eye(2), W), 1e-7)
    assert_close(spectrum.eigenpairs(op, KEY).values, np.linalg.eigvalsh(dense)[-1])
    assert_close(spectrum.density(op, KEY, 1).nodes, np.linalg.eigvalsh(dense))
    signs = spectrum.trace(op, KEY, 2).value - np.trace(dense)
    assert np.isclose(abs(signs), [0, 2 * abs(dense[0, 1])]).any()
    g = (POINTS @ W - TARGETS)[:, None] * POINTS
    for solver in None, {}:
        found = jaxcurv.self_influence(
            each, W, (POINTS, TARGETS), curvature=op, damping=0.0, solver=solver
        )
        assert_close(found, np.diag(g @ np.linalg.solve(dense, g.T)), 1e-7)


CALLS = {
    "hessian": lambda *data: jaxcurv.hessian(mean, W, *data).to_dense(),
    "ekfac": lambda *data: jaxcurv.ekfac(mean, W, *data).to_dense(),
    "estimator": lambda *data: jaxcurv.fisher_estimator(mean, "exact")(W, *data).factors.to_dense(),
    "laplace": lambda *data: jaxcurv.laplace(mean, W, *data).curvature.to_dense() / 9,
    "jacobian": lambda *data: (
        jaxcurv.jacobian(lambda w, x, y: x @ w, W, *data).rows().T @ POINTS / 9
    ),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", CALLS)
def test_every_entry_point_reads_data_alike(name):
    lists = POINTS.tolist(), TARGETS.tolist()
    for data in lists, [(POINTS, TARGETS)], [Dataset([lists])]:
        assert_close(CALLS[name](*data), POINTS.T @ POINTS / 9)
    batch = POINTS, TARGETS
    for loader in [batch] * 2, [list(batch)] * 2, shuffled(9):
        with pytest.raises(TypeError, match=r"jaxcurv.Dataset\(batches\)"):
            CALLS[name](loader)
    with pytest.raises(ValueError, match="all of"):
        CALLS[name](Dataset([batch]), TARGETS)


def test_a_table_that_the_loss_reads_by_name_stays_a_table():
    class Table:
        x = POINTS

        def __array__(self):
            return POINTS

    out = jaxcurv.fisher_estimator(lambda w, t: mean(w, t.x, TARGETS), "exact")(W, Table())
    assert_close(out.factors.to_dense(), POINTS.T @ POINTS / 9)


def test_influence_names_what_is_wrong_with_its_batches_and_its_solver():
    options = {"curvature": jaxcurv.ggn(mean, W, POINTS, TARGETS), "damping": 0.1}
    with pytest.raises(TypeError, match=r"jaxcurv.Dataset\(train\)"):
        jaxcurv.self_influence(each, W, [[POINTS, TARGETS]] * 2, **options)
    with pytest.raises(TypeError, match=r"solver has the key 'steps'.*max_steps"):
        jaxcurv.self_influence(each, W, (POINTS, TARGETS), solver={"steps": 3}, **options)


def test_describe_and_the_estimator_take_a_dataset():
    data = Dataset([(POINTS[:5], TARGETS[:5]), (POINTS[5:], TARGETS[5:])])
    expected = jaxcurv.describe(mean, W, POINTS, TARGETS).rows
    for args in [data], [(POINTS, TARGETS)], [POINTS.tolist(), TARGETS.tolist()]:
        assert jaxcurv.describe(mean, W, *args).rows == expected
    out = jaxcurv.fisher_estimator(mean, "exact")(W, data)
    assert_close(out.factors.to_dense(), POINTS.T @ POINTS / 9)
    assert_close(out.grads, POINTS.T @ (POINTS @ W - TARGETS) / 9)


def test_a_list_that_must_stay_static_does():
    op = jaxcurv.hessian(lambda w, shape: jnp.sum(jnp.ones(shape) * w @ w), W, [3, 2])
    assert_close(op.to_dense(), 6 * np.eye(2))


@pytest.mark.parametrize("f", [jaxcurv.ekfac, jaxcurv.laplace, jaxcurv.describe])
def test_an_unknown_option_is_reported_under_the_function_that_was_called(f):
    with pytest.raises(
        TypeError, match=rf"^{f.__name__}\(\) got an unexpected.*'shareing'.*sharing"
    ):
        f(mean, W, POINTS, TARGETS, shareing="reduce")
