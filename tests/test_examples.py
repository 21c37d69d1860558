import itertools
import os
import pathlib
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

from examples import (
    autoencoder,
    calibration,
    continual,
    digits,
    distributed,
    fashion_mnist,
    fully_sharded,
    neural_ode,
    retraining,
    training,
)
from tests.test_race import folder  # noqa: F401

pytestmark = pytest.mark.slow


def test_the_demo_trains_both_optimizers_and_saves_its_plot(tmp_path, capsys):
    digits.main(["--steps", "40", "--plot", str(tmp_path / "demo.png")])
    rows = {row[0]: row[1:] for row in map(str.split, capsys.readouterr().out.splitlines())}
    assert float(rows["K-FAC"][0]) < float(rows["Adam"][0])
    assert float(rows["K-FAC"][1].rstrip("%")) > 93
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_the_autoencoder_reaches_adams_error_in_a_tenth_of_its_steps(folder, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(autoencoder, "SIZES", (784, 4, 784))
    monkeypatch.setattr(autoencoder, "BATCH_SIZE", 8)
    # By this clock a second passes between reports: 100 steps of Adam, or 10 of K-FAC.
    clock = types.SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr(training, "time", clock)
    autoencoder.main(["--data", str(folder), "--seconds", "10"])
    *reports, verdict = capsys.readouterr().out.splitlines()
    adam, kfac = ([float(x.split()[-1]) for x in reports if x[0] == name] for name in "AK")
    images = fashion_mnist.load("test", folder)[0]
    assert len(adam) == 10 and kfac[-1] <= adam[-1] < images.var(0).sum()
    assert f"In {len(kfac)}.0 s, K-FAC reached the error that took Adam 10.0 s." == verdict


def test_the_autoencoder_says_how_to_get_its_data(tmp_path):
    with pytest.raises(fashion_mnist.DataError, match="apt-get install"):
        autoencoder.main(["--data", str(tmp_path)])


@pytest.mark.cpu
def test_the_fully_sharded_transformer_learns_with_an_eighth_of_its_state_on_a_device(capsys):
    fully_sharded.train(21, None)
    share, first, last = capsys.readouterr().out.splitlines()
    assert share == "Each of 8 devices holds 13% of the state."
    assert float(last.split()[-1]) < 0.6 * float(first.split()[-1])


def in_two_processes(steps, checkpoints):
    """The loss that each prints, with two devices apiece."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.distributed", f"--steps={steps}", "--processes=2"]
    command += [f"--checkpoints={checkpoints}", f"--coordinator={address}"]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_X64": "1"}
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | settings
    options = {"cwd": pathlib.Path(__file__).parents[1], "env": env, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([*command, f"--process={i}"], **options) for i in range(2)]
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [float(output.split(b"loss")[-1].split()[0]) for output in outputs]


@pytest.mark.cpu
def test_two_processes_match_one_and_resume_on_another_number_of_devices(tmp_path, x64):
    # In float32, sums in another order would hide a small fault behind their rounding.
    devices = jax.devices("cpu")
    unbroken = distributed.train(12, tmp_path / "unbroken", devices[:1])
    halfway = in_two_processes(6, tmp_path / "shared")
    resumed = distributed.train(12, tmp_path / "shared", devices[:8])
    assert halfway[0] == halfway[1] > 1.2 * unbroken
    assert resumed == pytest.approx(unbroken, rel=1e-9)


def figures(capsys):
    lines = capsys.readouterr().out.replace("%", "").splitlines()
    return [float(line.split()[-1]) for line in lines if line[-1].isdigit()]


def test_a_posterior_keeps_earlier_tasks_better_than_its_diagonal(capsys, monkeypatch):
    monkeypatch.setattr(continual, "STRENGTHS", (10.0,))
    continual.main(["--tasks", "4", "--steps", "150"])
    plain, diagonal, kronecker = figures(capsys)
    assert plain < diagonal < kronecker


def test_influence_follows_retraining_better_than_gradients_do(capsys):
    retraining.main(["--halves", "20"])
    ekfac, gradients, *areas = figures(capsys)
    assert ekfac > gradients + 0.2
    assert min(areas) > 0.9


def test_each_way_of_calibrating_lowers_an_overfitted_heads_loss():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    x = np.float32(rng.normal(size=(600, 100)) + 0.15 * rng.normal(size=(3, 100))[y])
    trained, *others = (loss for loss, _ in calibration.compare(x, y).values())
    assert max(others) < trained


def test_the_neural_ode_fits_its_paths(capsys):
    neural_ode.main(["--steps", "20"])
    assert float(capsys.readouterr().out.split(": ")[1].split(",")[0]) < 1e-4
