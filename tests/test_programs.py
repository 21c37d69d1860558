"""A few of the programs that `make fuzz` runs by the thousand."""

import pytest

from tests import fuzz, heads

RANKS = {"falls back": 0, "has a note": 1, "exact": 2}
# From seed 1 on, the least rank of each parameter. One that falls back is held to less, so without
# these a tracer that gave up on everything would pass.
LEAST = """
22 110 222 22 02 2 11 1 000 22 000 10 0 1100 22 1 22 2
0 00 1 2 2 01 2 2 2 2 000 2 02 2 10122 22 2202 000
"""


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("seed", range(1, 37))
def test_generated_program_keeps_its_layers_and_matches_dense_autodiff(seed):
    outcomes, least = fuzz.check(seed), LEAST.split()[seed - 1]
    assert all(RANKS[x] >= int(rank) for x, rank in zip(outcomes, least, strict=True)), outcomes


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("seed", range(12))
def test_generated_head_has_the_dense_hessian_of_its_known_terms(seed):
    heads.check(seed)
