"""Times one library on one network, in a process of its own, and prints the result as JSON."""

import argparse
import functools
import json
import resource
import time

import numpy as np

from benchmarks.analysis import problems

BATCH_SIZE, QUERIES, PRIOR, DAMPING = 256, 64, 10.0, 1.0
# laplace-torch takes 11 GiB to predict 64 images at once with the convolutional network.
PREDICTIONS = 8


def jaxcurv_jobs(tool, layers, train, queries, repeats):
    import jax

    import jaxcurv
    from benchmarks.analysis.network import logits, loss_fn, losses

    data, kept = jaxcurv.Dataset(problems.batches(train, BATCH_SIZE) * repeats), {}

    def fit():
        if tool == "laplace":
            kept["fit"] = jaxcurv.laplace(loss_fn, layers, data, rows="all")
        else:
            kept["fit"] = jaxcurv.ekfac(loss_fn, layers, data, mode="empirical", rows="all")
        jax.block_until_ready(kept["fit"])

    def score(f, *args):
        return np.asarray(f(losses, layers, *args, data, curvature=kept["fit"], damping=DAMPING))

    if tool == "laplace":
        return {
            "fit": fit,
            "predict": lambda: np.asarray(kept["fit"].probabilities(logits, queries[0], PRIOR)),
        }
    return {
        "fit": fit,
        "scores": functools.partial(score, jaxcurv.influence, queries),
        "self-influence": functools.partial(score, jaxcurv.self_influence),
    }


def peer_jobs(tool, layers, train, queries, repeats):
    from benchmarks.analysis import peers

    if tool == "influence":
        influence = peers.Influence(layers, train, BATCH_SIZE)
        return {
            "fit": influence.fit,
            "scores": lambda: influence.scores(queries, DAMPING),
            "self-influence": lambda: influence.self_scores(DAMPING),
        }
    kept, x = {}, peers.Examples(*queries).x

    def fit():
        kept["fit"] = peers.laplace(layers, train, BATCH_SIZE, "kron")
        kept["fit"].prior_precision = PRIOR

    return {"fit": fit, "predict": lambda: kept["fit"](x, link_approx="probit").detach().numpy()}


def timed(job):
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["jaxcurv", "peer"])
    parser.add_argument("tool", choices=["laplace", "influence"])
    parser.add_argument("network", choices=problems.LARGE)
    parser.add_argument("examples", type=int)
    parser.add_argument("repeats", type=int, help="how many times jaxcurv's data set holds them")
    args = parser.parse_args()
    network = problems.LARGE[args.network]
    # Without biases, both Laplace approximations are the same matrix.
    layers = problems.weights(network, np.float32, bias=args.tool == "influence")
    counts = args.examples, PREDICTIONS if args.tool == "laplace" else QUERIES
    data = (problems.examples(network, np.float32, n, seed=n) for n in counts)
    make = jaxcurv_jobs if args.library == "jaxcurv" else peer_jobs
    report = {}
    for name, job in make(args.tool, layers, *data, args.repeats).items():
        first, result = timed(job)
        times = []
        while len(times) < 5 and sum(times) < 1:
            times.append(timed(job)[0])
        sample = [] if result is None else result.ravel()[:200].tolist()
        report[name] = {"first": first, "seconds": min(times), "sample": sample}
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"jobs": report, "megabytes": megabytes}))


if __name__ == "__main__":
    main()
