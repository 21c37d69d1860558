import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxcurv import gru


@pytest.fixture
def state_dict(reference):
    data = reference("gru_bidirectional")
    return {k.removeprefix("params/"): x for k, x in data.items() if k.startswith("params/")}


def test_init_is_uniform_within_pytorchs_bound_and_draws_each_array_apart():
    params = jax.jit(lambda key: gru.init(key, 64, 64))(jax.random.key(0))
    cell = jax.device_get(params[0]["forward"])
    for x in cell.values():
        assert np.abs(x).max() <= 1 / 8
        assert x.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.1)
    assert (cell["w_ih"] != cell["w_hh"]).all()
    half = jax.eval_shape(lambda: gru.init(jax.random.key(0), 2, 3, dtype=jnp.bfloat16))
    assert {x.dtype for x in jax.tree.leaves(half)} == {np.dtype(jnp.bfloat16)}


@pytest.mark.parametrize("sizes", [(0, 3, 1), (2, 3.0, 1), (2, 3, True)])
def test_init_refuses_what_is_not_a_size(sizes):
    with pytest.raises(ValueError, match="is not a size"):
        gru.init(jax.random.key(0), *sizes)


def test_to_torch_inverts_from_torch(x64, state_dict):
    arrays = gru.to_torch(gru.from_torch(state_dict))
    assert list(arrays) == list(state_dict)
    jax.tree.map(assert_array_equal, arrays, state_dict)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: {k: x for k, x in d.items() if "bias" not in k}, "bias_ih_l0 is missing"),
        (lambda d: {f"rnn.{k}": x for k, x in d.items()}, "no prefix"),
        (lambda d: d | {"head.weight": np.ones(2)}, "head.weight is not expected"),
        (lambda d: d | {"weight_hh_l1": d["weight_hh_l1"].T}, "weight_hh_l1 has shape"),
        (lambda d: {k.replace("l1", "l2"): x for k, x in d.items()}, "weight_ih_l1 is missing"),
    ],
)
def test_a_malformed_state_dict_is_named(state_dict, spoil, message):
    with pytest.raises(ValueError, match=message):
        gru.from_torch(spoil(state_dict))
