"""A few of the programs that `make fuzz` runs by the thousand."""

import pytest

from tests import fuzz


# In 97, finding the weights of the losses once went back through a `Ref` into a scan.
@pytest.mark.parametrize("seed", [*range(1, 25), 97])
def test_generated_program_matches_dense_autodiff_or_gives_a_reason(seed):
    fuzz.check(seed)
