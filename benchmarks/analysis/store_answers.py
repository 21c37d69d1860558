"""Writes the peers' float64 answers to tests/data/analysis_peers.npz, with the weights and data.

Run `python -m benchmarks.analysis.store_answers` in the peers' environment (see `__main__.py`).
"""

import importlib.metadata
import pathlib

import numpy as np
import torch

from benchmarks.analysis import peers, problems

PATH = pathlib.Path(__file__).parents[2] / "tests" / "data" / "analysis_peers.npz"
PRIOR, DAMPING, BATCH_SIZE = 0.7, 0.01, 16


def answers(network):
    layers = problems.weights(network, np.float64)
    train, queries = (problems.examples(network, np.float64, n, seed=n) for n in (40, 4))
    found = {f"{name}{i}": x for i, layer in enumerate(layers) for name, x in layer.items()}
    found |= dict(zip(["x", "y", "query_x", "query_y"], train + queries, strict=True))
    x = peers.Examples(*queries).x
    # laplace-torch gives a bias a block of its own, so Kronecker factors are compared without any.
    bare = problems.weights(network, np.float64, bias=False)
    for name, weights, *kind in [
        ("kfac", bare, "kron"),
        ("diagonal", layers, "diag"),
        ("full", layers, "full"),
        ("last_layer", layers, "full", "last_layer"),
    ]:
        posterior = peers.laplace(weights, train, BATCH_SIZE, *kind)
        evidence = posterior.log_marginal_likelihood(torch.tensor(PRIOR))
        found[f"{name}/evidence"] = evidence.detach().numpy()
        found[f"{name}/covariance"] = posterior._glm_predictive_distribution(x)[1].detach().numpy()
        found[f"{name}/probit"] = posterior(x, link_approx="probit").detach().numpy()
    for strategy in "kfac", "ekfac":
        influence = peers.Influence(layers, train, BATCH_SIZE, strategy)
        influence.fit()
        found[f"{strategy}/scores"] = influence.scores(queries, DAMPING)
        found[f"{strategy}/self_scores"] = influence.self_scores(DAMPING)
    return found


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    stored = {f"{k}/{name}": x for k, v in problems.SMALL.items() for name, x in answers(v).items()}
    versions = [f"{k} {importlib.metadata.version(k)}" for k in ("laplace-torch", "kronfluence")]
    np.savez_compressed(PATH, prior=PRIOR, damping=DAMPING, versions=versions, **stored)
