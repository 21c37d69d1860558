"""A few of the programs that `make fuzz` runs by the thousand."""

import pytest

from tests import fuzz


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("seed", range(1, 37))
def test_generated_program_matches_dense_autodiff_or_gives_a_reason(seed):
    fuzz.check(seed)
