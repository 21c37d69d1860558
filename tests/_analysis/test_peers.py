"""Against laplace-torch and kronfluence; benchmarks/analysis/store_answers.py made their numbers.

Both count rows that no cotangent reaches, which is `rows="all"`.
"""

import numpy as np
import pytest
from scipy import special

import jaxcurv
from benchmarks.analysis.network import logits, loss_fn, losses
from tests.dense_answers import assert_close


@pytest.fixture
def stored(network, reference, x64):
    found = {k.removeprefix(f"{network}/"): x for k, x in reference("analysis_peers").items()}
    return found | {"layers": [{"w": found[f"w{i}"], "b": found[f"b{i}"]} for i in range(3)]}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["kfac", "diagonal", "full", "last_layer"])
@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_posterior_equals_laplace_torchs(stored, kind):
    layers = [{"w": x["w"]} if kind == "kfac" else x for x in stored["layers"]]
    last = {"curvature": "full", "wrt": [False, False, True]}
    options = last if kind == "last_layer" else {"curvature": kind}
    post = jaxcurv.laplace(loss_fn, layers, stored["x"], stored["y"], rows="all", **options)
    x, prior = stored["query_x"], stored["prior"]
    assert_close(post.log_evidence(prior), stored[f"{kind}/evidence"])
    assert_close(post.predict(logits, x, prior).covariance, stored[f"{kind}/covariance"])
    # Its probit takes each logit's own variance, and not that of its distance from the largest.
    mean, covariance = np.array(logits(layers, x)), stored[f"{kind}/covariance"]
    gaps = np.eye(mean.shape[1]) - np.eye(mean.shape[1])[mean.argmax(1), None]
    variances = np.einsum("nki,nij,nkj->nk", gaps, covariance, gaps)
    scaled = np.einsum("nki,ni->nk", gaps, mean) / np.sqrt(1 + np.pi / 8 * variances)
    assert_close(post.probabilities(logits, x, prior), special.softmax(scaled, 1))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_scores_equal_kronfluences(stored, kind):
    layers, train = stored["layers"], (stored["x"], stored["y"])
    if kind == "ekfac":
        factors = jaxcurv.ekfac(loss_fn, layers, *train, mode="empirical", rows="all")
    else:
        factors = jaxcurv.fisher_estimator(loss_fn, "empirical", rows="all")(layers, *train).factors
        # kronfluence's "kfac" divides a convolution's `G` by its number of positions.
        for block in factors.blocks.values():
            block["g"] *= len(train[0]) / block["rows"][0]
    options = {"curvature": factors, "damping": stored["damping"]}
    found = jaxcurv.influence(
        losses, layers, (stored["query_x"], stored["query_y"]), train, **options
    )
    assert_close(found, stored[f"{kind}/scores"])
    assert_close(
        jaxcurv.self_influence(losses, layers, train, **options), stored[f"{kind}/self_scores"]
    )
