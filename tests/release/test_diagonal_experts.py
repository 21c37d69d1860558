"""A state of diagonal blocks for experts and a normed weight goes on, as the changelog says."""

import pickle

import chex
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxcurv
from tests.data.format_1.diagonal_experts.write import ARGS, FOLDER, PARAMS, loss_fn, trained

STORED = pickle.loads((FOLDER / "kfac.pickle").read_bytes())
OLD = jaxcurv.kfac(loss_fn, ARGS, experts=False, fallback="diagonal")


def test_it_opens_whole_with_the_old_options(tmp_path):
    outline = PARAMS, OLD.init(PARAMS)
    restored = serialization.from_bytes(outline, (FOLDER / "kfac.msgpack").read_bytes())
    chex.assert_trees_all_equal(restored, STORED)
    chex.assert_trees_all_equal_shapes_and_dtypes(outline, STORED)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", STORED)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "run", outline), STORED)


@pytest.mark.slow
@pytest.mark.parametrize("new_blocks", [False, True])
def test_it_trains_on(new_blocks):
    tx, (params, state) = OLD, STORED
    if new_blocks:
        tx = jaxcurv.kfac(loss_fn, ARGS)
        state = state._replace(curvature=tx.init(params).curvature)
    after, state = trained(tx, (params, state), 60)
    assert (state.count, state.skipped) == (65, 0)
    assert loss_fn(after, *ARGS) < 0.2 * loss_fn(params, *ARGS)
    assert all(("a" in state.curvature.statistics[k]) == new_blocks for k in ("experts", "normed"))


def test_the_new_defaults_refuse_it_with_the_remedy():
    with pytest.raises(ValueError, match='experts=False and fallback="diagonal"'):
        trained(jaxcurv.kfac(loss_fn, ARGS), STORED, 1)
