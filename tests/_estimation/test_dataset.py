import functools
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies

import jaxcurv
from jaxcurv import Dataset, spectrum
from tests import problems
from tests.dense_answers import assert_close
from tests.problems import PARAMS, V, X, Y, flat, logits, loss_fn

pytestmark = pytest.mark.usefixtures("x64")


def split(size, *arrays):
    return [tuple(x[i : i + size] for x in arrays) for i in range(0, len(arrays[0]), size)]


class Loader:
    """Makes its batches on demand, in a new order each time, and counts those alive."""

    def __init__(self, size, copies=1):
        self.size, self.copies, self.rng = size, copies, np.random.default_rng(0)
        self.made, self.most_alive = [], 0

    def __iter__(self):
        order = self.rng.permutation(len(X) * self.copies) % len(X)
        for (rows,) in split(self.size, order):
            x = X[rows]
            self.made.append(weakref.ref(x))
            self.most_alive = max(self.most_alive, sum(ref() is not None for ref in self.made))
            yield x, Y[rows]


@functools.cache
def dense_fisher():
    return problems.softmax_fisher(lambda p: logits(p, X), PARAMS)


def test_ragged_shuffled_batches_equal_one_large_batch():
    expected = problems.dense_hessian(loss_fn, PARAMS, X, Y) @ flat(V)
    assert_close(jaxcurv.hessian(loss_fn, PARAMS, Dataset(Loader(6))) @ V, expected)


@pytest.mark.slow
def test_pooled_estimates_of_a_tied_model_equal_those_of_one_large_batch():
    estimate = jaxcurv.fisher_estimator(problems.tied_loss, "empirical")
    args = problems.TOKENS, problems.NEXT
    pooled = Dataset(iter(split(5, *args))).pool(estimate, problems.TIED)
    whole = estimate(problems.TIED, *args)
    assert_close((pooled.loss, pooled.grads), (whole.loss, whole.grads))
    assert_close(pooled.factors.to_dense(), whole.factors.to_dense())


def masked_mean(x, mask):
    return jnp.where(mask, x, 0).sum() / mask.sum()


def count_unmasked(batch):
    return batch[1].sum()


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(strategies.lists(strategies.booleans(), min_size=16, max_size=16).filter(any))
def test_masked_means_pool_by_their_counts_even_where_a_batch_is_all_padding(mask):
    data = Dataset(split(3, X[:, 0], np.array(mask)), batch_size=count_unmasked)
    assert_close(data.pool(masked_mean), X[mask, 0].mean())


def test_batch_counts_as_its_marked_loss_says_wherever_keys_and_state_stand():
    def masked(w, key, state, x, mask):
        losses = jaxcurv.losses.l2_loss((x * state) @ w)
        return jnp.sum(losses * mask) / jnp.maximum(mask.sum(), 1)

    mask = np.arange(16) % 3 * (np.arange(16) < 12) > 0
    state, w = np.ones(X.shape[1]), np.ones(X.shape[1])
    data = Dataset([(jax.random.PRNGKey(0), state, *batch) for batch in split(6, X, mask)])
    expected = X[mask].T @ X[mask] / mask.sum()
    assert_close(jaxcurv.ggn(masked, w, data) @ w, expected @ w)
    estimate = jaxcurv.fisher_estimator(masked, "exact")
    assert_close(data.pool(estimate, w).grads, expected @ w)
    assert_close(data.pool(lambda key, state, x, mask: x.mean(0)), X.mean(0))


def test_typed_keys_reach_a_compiled_pass():
    keys = [jax.random.key(i) for i in range(2)]
    data = Dataset([(key, X) for key in keys])
    pool = functools.partial(data.pool, lambda key, x: jax.random.normal(key))
    assert_close(jax.jit(pool)(), np.mean([jax.random.normal(key) for key in keys]))


class Dropping(Loader):
    def __iter__(self):
        return (batch for batch in super().__iter__() if len(batch[0]) == self.size)


def with_dropout(p, x, y):
    return loss_fn(p, x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxcurv.ggn(loss_fn, PARAMS, Dataset(Dropping(6))), "other examples"),
        (lambda: jaxcurv.ggn(with_dropout, PARAMS, Dataset(Loader(8))), "random numbers"),
        (
            lambda: jaxcurv.fisher(
                loss_fn, PARAMS, Dataset(Loader(8)), mode="gradients", key=jax.random.key(0)
            ),
            "draws by position",
        ),
    ],
)
def test_loader_that_would_give_a_second_matrix_is_an_error(build, message):
    op = build()
    op @ V
    with pytest.raises(ValueError, match=message):
        op @ V


def test_sums_add():
    data = Dataset(split(6, X, Y), reduction="sum")
    op = jaxcurv.ggn(lambda p, x, y: len(x) * loss_fn(p, x, y), PARAMS, data)
    assert_close(flat(op @ V), 16 * dense_fisher() @ flat(V))


def test_each_batch_has_its_own_key_in_and_out_of_jit():
    data = Dataset([np.eye(4)[i : i + 1] for i in range(4)], reduction="sum")
    pool = functools.partial(data.pool, lambda x, key: x[0] * jax.random.normal(key))
    draws = pool(key=jax.random.key(0))
    assert len(set(draws.tolist())) == 4
    assert_close(jax.jit(pool)(key=jax.random.key(0)), draws)


@pytest.mark.slow
def test_operator_over_a_loader_goes_into_compiled_iterations():
    op = jaxcurv.ggn(loss_fn, PARAMS, Dataset(Loader(6)))
    assert_close((op + 2 * op).to_dense(), 3 * dense_fisher())
    top = spectrum.eigenpairs(op, jax.random.key(0)).values
    assert_close(top, np.linalg.eigvalsh(dense_fisher())[-1])


def test_neither_memory_nor_the_program_grows_with_the_number_of_batches():
    traces, lines = [], []

    def f(x, y):
        traces[-1] += 1
        return x.mean()

    for copies in 2, 50:
        traces.append(0)
        loader = Loader(6, copies)
        pool = functools.partial(Dataset(loader).pool, functools.partial(f))
        assert_close([pool(), jax.jit(pool)()], [X.mean()] * 2)
        lines.append(len(jax.jit(pool).lower().as_text().splitlines()))
        assert loader.most_alive <= 6
    assert traces[0] == traces[1] and lines[0] == lines[1]


def test_batches_of_any_dtype_and_library_reach_a_compiled_pass():
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return X.T

    batch = [Tensor(), {"mask": X > 0, "half": jnp.asarray(X, jnp.bfloat16), "flag": "on"}]
    f = lambda x, more: (x.T * more["mask"] + more["half"]) * len(more["flag"])  # noqa: E731
    expected = (np.maximum(X, 0) + X.astype(jnp.bfloat16)) * 2
    assert_close(jax.jit(lambda: Dataset([batch] * 2).pool(f))(), expected)


def test_progress_bar_counts_batches(capsys, monkeypatch):
    data = Dataset([X, X, X], progress=True)
    data.pool(jnp.mean)
    assert "3/3" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match=r"jaxcurv\[progress\]"):
        data.pool(jnp.mean)


@pytest.mark.parametrize("compiled", [False, True])
def test_batches_that_change_between_passes_are_an_error(compiled):
    batches = [X, X]
    pool = functools.partial(Dataset(batches).pool, jnp.mean)
    pool = jax.jit(pool) if compiled else pool
    pool().block_until_ready()
    for changed in [X], [X, X, X]:
        batches[:] = changed
        with pytest.raises(Exception, match=f"gave 2 batches, and now {len(changed)}"):
            pool().block_until_ready()


class Once:
    def __init__(self):
        self.batches = iter(split(8, X, Y))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Dataset(X), "iterable of batches"),
        (lambda: Dataset([X], reduction="max"), "reduction='max'"),
        (lambda: Dataset([]).pool(jnp.mean), "empty or exhausted"),
        (lambda: Dataset([X, X[:3]]).pool(jnp.sin), "shapes depend on the batch"),
        (lambda: Dataset([X], batch_size=lambda _: 0).pool(jnp.mean), "add up to 0"),
        (lambda: Dataset([np.ones(())]).pool(jnp.mean), "no leading dimension"),
        (lambda: jaxcurv.ggn(loss_fn, PARAMS, Dataset([])), "empty"),
        (lambda: jaxcurv.ggn(loss_fn, PARAMS, Dataset(iter([(X, Y)]))), "exhausted"),
        (lambda: (op := jaxcurv.ggn(loss_fn, PARAMS, Dataset(Once()))) @ (op @ V), "exhausted"),
        (lambda: jaxcurv.ggn(loss_fn, PARAMS, Dataset([X]), Y), "all of"),
        (lambda: jaxcurv.ggn(loss_fn, PARAMS, Dataset([X]), axis_name="i"), "Every replica"),
        (
            lambda: Dataset([(X, Y)]).pool(
                functools.partial(jaxcurv.ekfac, mode="empirical"), loss_fn, PARAMS
            ),
            "do not add",
        ),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call())
