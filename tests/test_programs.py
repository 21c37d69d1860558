"""A few of the programs that `make fuzz` runs by the thousand."""

import pytest

from tests import fuzz, heads


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("seed", range(1, 37))
def test_generated_program_matches_dense_autodiff_or_gives_a_reason(seed):
    fuzz.check(seed)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("seed", range(12))
def test_generated_head_has_the_dense_hessian_of_its_known_terms(seed):
    heads.check(seed)
