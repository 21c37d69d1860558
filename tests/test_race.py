import gzip
import json
import math

import jax
import numpy as np
import optax
import pytest

from benchmarks.race import __main__ as command
from benchmarks.race import heats, records, report, runner, tasks, tuning
from examples import fashion_mnist


def idx(array):
    shape = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


@pytest.fixture
def folder(tmp_path):
    """Eight images in each split: the training files gzipped and the test files plain."""
    images = np.arange(8 * 28 * 28).reshape(8, 28, 28) % 256
    for name, array in (("images-idx3", images), ("labels-idx1", np.arange(8))):
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(gzip.compress(idx(array)))
        (tmp_path / f"t10k-{name}-ubyte").write_bytes(idx(array))
    return tmp_path


@pytest.fixture(scope="module")
def linear():
    """A linear classifier of separable points, under the name of a task of the race."""
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    data = jax.device_put((x, x.argmax(-1).astype(np.int32)))
    return tasks.Task(
        "cnn",
        init=lambda key: {"w": 0.1 * jax.random.normal(key, (3, 3))},
        logits=lambda params, x: x @ params["w"],
        train=data,
        held_out=jax.tree.map(lambda a: a[None], data),
    )


@pytest.mark.parametrize("split", ["train", "test"])
def test_loader_reads_gzipped_and_plain_files(folder, split):
    images, labels = fashion_mnist.load(split, folder)
    assert images.shape == (8, 28, 28)
    np.testing.assert_allclose(images[0, 1, 2], 30 / 255)
    assert labels.tolist() == list(range(8))


@pytest.mark.parametrize("keep", [0, 6, -9])
@pytest.mark.parametrize(
    ("split", "name"), [("train", "train-images-idx3-ubyte.gz"), ("test", "t10k-images-idx3-ubyte")]
)
def test_loader_names_a_truncated_file(folder, split, name, keep):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    with pytest.raises(fashion_mnist.DataError, match=f"{name} is truncated"):
        fashion_mnist.load(split, folder)


def test_loader_says_how_to_get_missing_data(tmp_path):
    with pytest.raises(fashion_mnist.DataError, match="apt-get install dataset-fashion-mnist"):
        fashion_mnist.load("train", tmp_path)


@pytest.mark.parametrize("name", tasks.TASKS)
def test_every_task_has_a_scalar_loss_that_muon_accepts(folder, name):
    task = tasks.load(name, folder)

    def trace(key, x, y):
        params, tx = task.init(key), runner.muon(learning_rate=0.1)
        loss, grads = jax.value_and_grad(task.loss_fn(optax))(params, x[0], y[0])
        return loss, tx.update(grads, tx.init(params), params)

    assert jax.eval_shape(trace, jax.random.key(0), *task.held_out)[0].shape == ()


def test_decay_rises_to_one_and_ends_near_zero():
    decay = runner.multiplier("decay", 100)
    assert [decay(step) for step in (0, 5, 99)] == pytest.approx([1 / 6, 1, 1 / 95])
    assert jax.jit(decay)(52) == pytest.approx(decay(52))


def test_crossings_are_interpolated():
    curve = runner.Curve(steps=[0, 10, 30], seconds=[0.0, 1.0, 2.0], losses=[9.0, 5.0, 1.0])
    assert curve.reach(2.0) == (1.75, 25)
    assert curve.reach(0.5) == (math.inf, math.inf)


def test_a_full_batch_run_matches_a_plain_loop(linear):
    curve = runner.run(linear, "adam", 64, 5, "constant", seed=1, learning_rate=0.1)
    params, tx, loss_fn = linear.init(jax.random.key(1)), optax.adamw(0.1), linear.loss_fn(optax)
    state = tx.init(params)
    for _ in range(5):
        updates, state = tx.update(jax.grad(loss_fn)(params, *linear.train), state, params)
        params = optax.apply_updates(params, updates)
    assert curve.steps[-1] == 5
    assert curve.losses[-1] == pytest.approx(float(loss_fn(params, *linear.train)), rel=1e-5)


def test_a_diverging_run_stops_early(linear):
    assert runner.run(linear, "adam", 8, 100, learning_rate=-10.0).steps[-1] < 100


def test_search_finds_an_interior_optimum():
    def loss(settings):
        return abs(math.log(settings["learning_rate"] / 0.016)) + abs(settings["batch_size"] - 32)

    start = {"learning_rate": 0.001, "batch_size": 256}
    assert tuning.search(loss, start, list(start)) == {"learning_rate": 0.016, "batch_size": 32}


@pytest.mark.parametrize(("needed", "horizon"), [(3.0, 3.1), (11.0, 12.6), (99.0, 20.0)])
def test_ladder_stops_at_the_shortest_horizon_that_suffices(needed, horizon):
    assert tuning.shortest_horizon(lambda h: h >= needed, 6.3) == horizon


def test_a_heat_lengthens_a_horizon_that_misses(linear, monkeypatch):
    def stretches(task, optimizer, steps, **settings):
        yield runner.Curve([0, steps], [0.0, 1.0], [1.0, 1 / steps])

    monkeypatch.setattr(runner, "stretches", stretches)
    tuned = {"muon": {"chosen": {}, "horizon": 5.0, "steps": 50}}
    result = heats.heat(linear, tuned, goal=1 / 70, quick=False)["muon"]
    assert (result["horizon"], len(result["runs"])) == (7.9, 3)


def test_parts_of_a_race_merge_into_one_report(linear, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(tasks, "load", lambda *args: linear)
    record = tmp_path / "tuning.json"
    settings = {"batch_size": 8, "schedule": "decay", "learning_rate": 0.1}
    for name in ("adam", "muon"):
        records.update(record, "cnn", name, {"chosen": settings, "horizon": 20.0, "steps": 100})
    flags = ["--quick", "--tasks=cnn", f"--tuning={record}", f"--output={tmp_path}"]
    command.main([*flags, "--optimizers=adam", "--no-report"])
    adam = json.loads((tmp_path / "results.json").read_text())["cnn"]["adam"]
    command.main([*flags, "--resume", "--optimizers", "adam", "muon"])

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["cnn"]["adam"] == adam
    assert "| muon |" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert (tmp_path / "curves.png").exists()
    results["cnn"]["kfac-jax"] = {"error": "ValueError: no"}
    assert "kfac-jax does not run on cnn: `ValueError: no`" in report.table(results)
    with pytest.raises(tuning.NotTunedError, match="--tune --tasks cnn --optimizers jaxcurv"):
        command.main([*flags, "--optimizers=jaxcurv"])
