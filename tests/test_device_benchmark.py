import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import device

pytestmark = pytest.mark.slow


def test_a_device_that_agrees_with_float64_passes(capsys):
    assert device.main(["--checks", "Gauss-Newton product"]) == 0
    assert 0 < float(capsys.readouterr().out.split()[-2]) < 1e-5


def test_a_result_that_float32_spoils_fails(capsys, monkeypatch):
    cancelling = (lambda x: (x + 1e9) - jnp.round(x + 1e9)), (np.float32([0.25]),)
    monkeypatch.setattr(device, "checks", lambda: {"cancelling": cancelling})
    assert device.main(["--checks"]) == 1
    *_, spoilt, defaults = capsys.readouterr().out.splitlines()
    assert "FAILED" in spoilt
    assert float(defaults.split()[-1]) < device.POISSON_TOLERANCE
