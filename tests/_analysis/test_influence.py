import functools

import jax
import numpy as np
import pytest
from scipy import stats

import jaxcurv
from tests._analysis import models
from tests._analysis.models import DATA, PARAMS, dataset, dense, sequence_losses
from tests.dense_answers import assert_close, normal

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow
def test_scores_of_masked_sequences_equal_dense_algebra():
    factors = jaxcurv.ekfac(models.summed_loss, PARAMS, *DATA, mode="empirical")
    g, matrix = dense()[3], np.asarray(factors.to_dense())
    answer = g @ np.linalg.solve(matrix + 0.1 * np.eye(len(matrix)), g.T)
    options, data = {"curvature": factors, "damping": 0.1}, dataset(DATA, 3)
    assert_close(jaxcurv.influence(sequence_losses, PARAMS, data, data, **options), answer)
    assert_close(jaxcurv.self_influence(sequence_losses, PARAMS, data, **options), np.diag(answer))


X = normal(60, 4)
Y = (X @ [2.0, -1.0, 0.5, 0.0] + normal(60) > 0).astype(float)
A, DAMPING = np.c_[np.ones(len(X)), X], 0.02
TRAIN, QUERIES = dataset((X[5:], Y[5:]), 20), (X[:5], Y[:5])


def losses(p, x, y):
    return jaxcurv.losses.sigmoid_binary_cross_entropy(x @ p["w"] + p["b"], y)


def loss_fn(p, x, y):
    return losses(p, x, y).mean()


def retrain(kept):
    """The minimum, the examples' gradients and the Hessian, by Newton's method."""
    theta = np.zeros(5)
    for _ in range(12):
        p = 1 / (1 + np.exp(-A @ theta))
        g, h = A * (p - Y)[:, None], A[kept].T * (p * (1 - p))[kept] @ A[kept] / 55
        theta -= np.linalg.solve(h + DAMPING * np.eye(5), g[kept].sum(0) / 55 + DAMPING * theta)
    return theta, g, h


THETA, G, H = retrain(np.arange(5, 60))
FIT = {"b": THETA[0], "w": THETA[1:]}
SCORES = G[:5] @ np.linalg.solve(H + DAMPING * np.eye(5), G[5:].T)


@functools.cache
def curvatures():
    factors = jaxcurv.fisher_estimator(loss_fn, "exact")(FIT, X[5:], Y[5:]).factors
    return jaxcurv.ggn(loss_fn, FIT, X[5:], Y[5:]), factors


def scores(f=losses, queries=QUERIES, train=TRAIN, **options):
    options = {"curvature": curvatures()[0], "damping": DAMPING} | options
    return jaxcurv.influence(f, FIT, queries, train, **options)


def test_scores_predict_retraining_without_each_example():
    def query_losses(theta):
        return np.logaddexp(0, A[:5] @ theta) - Y[:5] * (A[:5] @ theta)

    without = [retrain(np.delete(np.arange(5, 60), i))[0] for i in range(55)]
    changes = np.transpose([query_losses(x) - query_losses(THETA) for x in without])
    found = np.asarray(scores())
    assert_close(found, SCORES)
    assert min(stats.spearmanr(*pair)[0] for pair in zip(found, changes, strict=True)) > 0.99
    assert_close(found / 55, changes, 0.2)


def test_an_iterative_solve_agrees_or_warns():
    assert_close(scores(solver={"preconditioner": curvatures()[1]}), SCORES, 1e-7)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        scores(solver={"max_steps": 1})


def test_self_influence_under_an_operator_is_the_diagonal():
    found = jaxcurv.self_influence(losses, FIT, QUERIES, curvature=curvatures()[0], damping=DAMPING)
    assert_close(found, np.diag(G[:5] @ np.linalg.solve(H + DAMPING * np.eye(5), G[:5].T)))


@pytest.mark.parametrize("k", [3, 70])
def test_top_examples_are_the_greatest_scores(k):
    top, order = scores(top_k=k), np.argsort(-SCORES)[:, :k]
    np.testing.assert_array_equal(top.indices, order)
    assert_close(top.scores, np.take_along_axis(SCORES, order, 1))


def test_wrt_inverts_the_submatrix_and_jit_changes_nothing():
    def restricted(op, queries, train):
        return scores(losses, queries, train, curvature=op, wrt={"b": False, "w": True})

    answer = G[:5, 1:] @ np.linalg.solve(H[1:, 1:] + DAMPING * np.eye(4), G[5:, 1:].T)
    assert_close(jax.jit(restricted)(curvatures()[0], QUERIES, (X[5:], Y[5:])), answer)


def full(*args, **options):
    return jaxcurv.laplace(*args, curvature="full", **options).curvature


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("make", [jaxcurv.ekfac, jaxcurv.ggn, full])
def test_parameters_without_curvature_are_scored_only_if_asked_for(make):
    wrt = {"b": False, "w": True}
    matrix = make(loss_fn, FIT, X[5:], Y[5:], wrt=wrt)
    own = np.linalg.inv(matrix.to_dense()[1:, 1:] + DAMPING * np.eye(4))
    assert_close(scores(curvature=matrix), G[:5, 1:] @ own @ G[5:, 1:].T)
    found = scores(curvature=matrix, wrt=True)
    assert_close(found, G[:5] @ np.linalg.solve(matrix.to_dense() + DAMPING * np.eye(5), G[5:].T))


@pytest.mark.filterwarnings("error:With this damping", "ignore:Some scores")
@pytest.mark.parametrize("make", [jaxcurv.ekfac, jaxcurv.ggn])
def test_a_singular_curvature_is_warned_of_unless_it_is_damped(make):
    matrix = make(loss_fn, FIT, X[5:] * [1, 1, 0, 1], Y[5:])
    scores(curvature=matrix)
    with pytest.warns(RuntimeWarning, match="singular to within rounding"):
        scores(curvature=matrix, damping=0.0)


def test_several_passes_agree_unless_the_order_changes():
    class Shuffled:
        rng = np.random.default_rng(0)

        def __iter__(self):
            order = self.rng.permutation(20)
            yield X[order], Y[order]

    assert_close(scores(queries_per_pass=3), SCORES)
    with pytest.raises(ValueError, match="Turn off shuffling"):
        scores(train=jaxcurv.Dataset(Shuffled()), queries_per_pass=3)


def test_a_nan_is_not_hidden_by_keeping_the_top():
    with pytest.warns(RuntimeWarning, match="not finite"):
        scores(train=(X[:20], np.r_[Y[:19], -np.nan]), top_k=3)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="one loss for each example"):
        scores(loss_fn)
    with pytest.raises(TypeError, match=r"jaxcurv.Dataset\(train\)"):
        scores(train=[QUERIES, QUERIES])
    with pytest.raises(TypeError, match="curvature is a str"):
        scores(curvature="ekfac")
    for damping in -1.0, None:
        with pytest.raises(ValueError, match=f"damping={damping}"):
            scores(damping=damping)
    with pytest.raises(ValueError, match="share a block"):
        scores(curvature=curvatures()[1], wrt={"b": False, "w": True})


def test_the_most_harmful_examples_of_another_measurement():
    found = scores(queries=X[:5], query_fn=lambda p, x: x @ p["w"] + p["b"], top_k=3, largest=False)
    expected = A[:5] @ np.linalg.solve(H + DAMPING * np.eye(5), G[5:].T)
    np.testing.assert_array_equal(found.indices, np.argsort(expected)[:, :3])
    assert_close(found.scores, np.sort(expected)[:, :3])


@pytest.mark.parametrize(
    ("rank", "wrt"), [(2, True), (2, {"b": False, "w": True}), (5, {"b": False, "w": True})]
)
def test_eigenpairs_are_solved_directly(rank, wrt):
    matrix = jaxcurv.laplace(loss_fn, FIT, X[5:], Y[5:], curvature="low_rank", rank=rank).curvature
    g, h = (
        G[:, wrt is not True :],
        np.asarray(matrix.to_dense())[wrt is not True :, wrt is not True :],
    )
    expected = g[:5] @ np.linalg.solve(h + DAMPING * np.eye(len(h)), g[5:].T)
    assert_close(scores(curvature=matrix, wrt=wrt), expected)


def test_factors_add_scale_and_give_their_diagonal():
    estimate = jaxcurv.fisher_estimator(lambda *x: losses(*x).sum(), "exact")
    first, second, whole = (estimate(FIT, X[i], Y[i]).factors for i in np.s_[:7, 7:, :])
    dense = np.asarray(whole.to_dense())
    assert_close((np.float64(0.5) * sum([first, second]) * 3).to_dense(), 1.5 * dense)
    assert_close([whole.diagonal(), whole.eigh().diagonal()], [np.diag(dense)] * 2)
    assert_close((whole + curvatures()[0]).to_dense(), dense + H)
    with pytest.raises(ValueError, match="cannot be scaled by -1"):
        -1 * whole
