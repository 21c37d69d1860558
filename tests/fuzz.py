"""Holds generated programs to dense autodiff: `python -m tests.fuzz [count] [first seed]`."""

import collections
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxcurv
from jaxcurv._estimation.options import Options
from jaxcurv._estimation.passes import Passes
from jaxcurv._estimation.verify import kept_apart, rebuild
from tests import heads
from tests.programs import program


def loss_of(model):
    return lambda p, x: sum(jaxcurv.losses.l2_loss(y).sum() for y in model(p, x))


def assert_equal(found, expected, what):
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, err_msg=what)


def check_rows(case, options, plan):
    """Each loss's examples have, in the taps, the gradients that `jax.vjp` gives each alone."""

    @jax.jit
    def both(params, x, seeds, chosen, c):
        passes = Passes(options, plan, None, by_example=True)
        sinks = passes.pull_back([u[..., None] for u in seeds])[1]
        plain = jax.vjp(lambda p: case.model(p, x), params)[1](chosen)[0]
        return rebuild(passes, list(sinks.values()), c)[0], plain

    shapes = [mark.op.outputs[0].shape for mark in plan.model.marks]
    rng, apart = np.random.default_rng(0), kept_apart(plan)
    for number, mark in enumerate(plan.model.marks):
        seeds = [rng.normal(size=shape) * (i == number) for i, shape in enumerate(shapes)]
        for c in [np.ones(plan.examples), *np.eye(plan.examples)[: mark.examples]]:
            own = c[: mark.examples].reshape([-1] + [1] * (len(shapes[number]) - 1))
            chosen = [np.reshape(u * own, u.shape) if u.any() else u for u in seeds]
            found, expected = jax.device_get(both(case.params, case.x, seeds, chosen, c))
            for name in found if c.all() else apart:
                assert_equal(found[name], expected[name], f"{name}, weighted by {c}")


def check_entry_points(case, plan):
    """Diagonal blocks, the Jacobian's rows and EKFAC's eigenvalues are those of dense autodiff."""
    loss_fn = loss_of(case.model)

    def first(params, x):
        return jnp.atleast_1d(case.model(params, x)[0])

    @jax.jit
    def both(params, x):
        factors = jaxcurv.fisher_estimator(loss_fn, "exact", allow_unused=True)(params, x).factors
        corrected = jaxcurv.ekfac(loss_fn, params, x, allow_unused=True).to_dense()
        rows = jaxcurv.jacobian(first, params, x).rows()
        return factors.blocks, corrected, rows, jax.jacrev(case.model)(params, x)

    blocks, corrected, rows, jacobians = jax.device_get(both(case.params, case.x))
    dense = {
        k: np.concatenate([j[k].reshape(-1, x.size) for j in jacobians])
        for k, x in sorted(case.params.items())
    }
    for name in case.params:
        assert_equal(rows[name].ravel(), jacobians[0][name].ravel(), f"the rows of {name}")
    for name in set(plan.layout.diagonals) - set(plan.interacting()):
        assert_equal(blocks[name]["diagonal"].ravel(), (dense[name] ** 2).sum(0), name)
    if not plan.interacting():
        # With the true curvature along its eigenvectors, it is the true matrix's projection.
        j = np.hstack(list(dense.values()))
        expected = np.sum(j**2), np.sum(corrected * (j.T @ j))
        assert_equal((np.trace(corrected), np.sum(corrected**2)), expected, "ekfac")


def check(seed):
    """Raises on a mismatch. Otherwise gives each parameter's outcome."""
    case = program(seed)
    options = Options(loss_of(case.model), "empirical", rows="all", allow_unused=True)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        plan = options.plan(case.params, (case.x,))
        assert all(plan.reasons[name] for name in plan.probed)
        if len(plan.probed) < len(case.params):
            check_rows(case, options, plan)
        if seed % 4 == 0:
            check_entry_points(case, plan)
    apart = kept_apart(plan)
    return [
        "falls back" if name in plan.reasons else "exact" if name in apart else "has a note"
        for name in case.params
    ]


def main(count=2000, start=0):
    programs, parameters, failed = collections.Counter(), collections.Counter(), []
    for seed in range(start, start + count):
        try:
            outcomes = check(seed)
            if seed % 4 == 1:
                heads.check(seed)
        except Exception as error:
            failed.append(seed)
            message = " ".join(str(error).split())[:200]
            print(seed, program(seed).parts, type(error).__name__, message, flush=True)
            continue
        parameters.update(outcomes)
        programs[next(x for x in ("falls back", "has a note", "exact") if x in outcomes)] += 1
        if seed % 100 == 99:
            print(f"up to {seed}, {time.process_time():.0f} s: {dict(programs)}", flush=True)
    print(f"programs: {dict(programs)}\nparameters: {dict(parameters)}\nfailed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  # Its flags halve the time to compile.

    sys.exit(main(*map(int, sys.argv[1:])))
