"""What release 0.2 stored opens and gives its answers."""

import dataclasses
import functools
import pickle

import chex
import jax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxcurv
from tests.data.format_1.release_0_2 import write
from tests.data.format_1.release_0_2.write import CURVATURES, FOLDER, OPTIMIZERS, PARAMS
from tests.dense_answers import assert_close

ANSWERS = pickle.loads((FOLDER / "answers.pickle").read_bytes())


@functools.cache
def stored():
    """The trees, once every way of storing them proves to give those that the pickle holds."""
    trees = pickle.loads((FOLDER / "trees.pickle").read_bytes())
    like = {
        "runs": {name: (PARAMS, build().init(PARAMS)) for name, build in OPTIMIZERS.items()},
        "posteriors": {
            k: dataclasses.replace(
                jax.eval_shape(functools.partial(write.posterior, k)), terms=None
            )
            for k in CURVATURES
        },
    }
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(FOLDER / "orbax", like)
    chex.assert_trees_all_equal_shapes_and_dtypes(like, restored, {k: trees[k] for k in like})
    chex.assert_trees_all_equal(restored, {k: trees[k] for k in like})
    runs = serialization.from_bytes(like["runs"], (FOLDER / "runs.msgpack").read_bytes())
    chex.assert_trees_all_equal(runs, trees["runs"])
    return trees


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_it_did_in_the_release(name):
    step, carry = write.stepper(OPTIMIZERS[name]()), stored()["runs"][name]
    for _ in range(3):
        carry = step(*carry)
    assert_close(carry[0], ANSWERS[f"after {name}"], 1e-4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("curvature", CURVATURES)
def test_a_posterior_gives_the_answers_that_it_gave(curvature):
    found = write.answers(stored()["posteriors"][curvature])
    for x, expected in zip(found, ANSWERS[curvature], strict=True):
        assert_close(x, expected, 1e-4)


def test_an_estimate_and_a_table_unpickle():
    estimate, table = stored()["others"]
    assert (type(estimate), type(table)) == (jaxcurv.Estimate, jaxcurv.Table)
    assert "4×4 ⊗ 2×2" in repr(estimate.factors) and "4×4 ⊗ 2×2" in repr(table)
