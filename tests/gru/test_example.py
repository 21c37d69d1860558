import math

import pytest

from examples import char_gru

pytestmark = pytest.mark.slow


def test_the_character_model_learns_from_real_text(capsys):
    char_gru.main(["--steps", "40", "--hidden", "16"])
    steps, _, bits = capsys.readouterr().out.splitlines()[1].split()
    assert steps == "40"
    assert float(bits) < 0.6 * math.log2(char_gru.VOCABULARY)
