"""The posteriors that release 0.3 stored open, as the changelog says, and give their answers."""

import dataclasses
import functools
import pickle

import chex
import jax
import orbax.checkpoint as ocp
import pytest

from tests.data.format_1.release_0_3 import write
from tests.dense_answers import assert_close

PICKLED, ANSWERS = pickle.loads((write.FOLDER / "posteriors.pickle").read_bytes())


def outline(name):
    named = {"curvature": "kfac"} if name == "default" else {}
    found = jax.eval_shape(functools.partial(write.posterior, name, **named))
    return dataclasses.replace(found, terms=None)


@functools.cache
def restored():
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(write.FOLDER / "orbax", {k: outline(k) for k in write.CASES})


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", write.CASES)
def test_a_stored_posterior_gives_the_answers_that_it_gave(name):
    chex.assert_trees_all_equal(*(jax.tree.leaves(x[name]) for x in (restored(), PICKLED)))
    for post in PICKLED[name], restored()[name]:
        for found, expected in zip(write.answers(post), ANSWERS[name], strict=True):
            assert_close(found, expected, 1e-4)


def test_a_posterior_with_parts_is_stored_whole(tmp_path):
    post = write.posterior("two terms")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "post", post)
        checkpointer.wait_until_finished()
        like = jax.eval_shape(lambda: write.posterior("two terms"))
        copies = checkpointer.restore(tmp_path / "post", like), pickle.loads(pickle.dumps(post))
    for copy in copies:
        assert_close(copy.std(1.0, [0.1, 2.0]), post.std(1.0, [0.1, 2.0]), 1e-6)
