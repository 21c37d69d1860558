import gzip
import json
import math
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxcurv
from benchmarks.race import __main__ as race
from benchmarks.race import clock, losses, optimizers, records, report, soap, tasks, trials, tuning
from examples import fashion_mnist

pytestmark = pytest.mark.slow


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
def test_every_task_has_a_scalar_loss(folder, name, monkeypatch):
    zeros = lambda task: jax.tree.map(  # noqa: E731
        lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(task.init, jax.random.key(0))
    )
    monkeypatch.setattr(tasks.text, "_pretrained", lambda task: jax.device_put(zeros(task)))
    task = tasks.load.__wrapped__(name, folder)
    assert jax.eval_shape(task.evaluate, zeros(task)).shape == ()
    assert task.name == name


def test_decay_rises_to_one_and_ends_near_zero():
    assert [tasks.decay(100)(step) for step in (0, 5, 99)] == pytest.approx([1 / 6, 1, 1 / 95])


def soap_by_the_paper(grads, b1, b2, period):
    """Algorithms 3 and 4 in NumPy, with momentum in the parameters' own basis."""
    left, right, mean, square = grads[0] @ grads[0].T, grads[0].T @ grads[0], 0, 0
    left, right = (1 - b2) * left, (1 - b2) * right
    ql, qr = (np.linalg.svd(factor)[0] for factor in (left, right))
    yield np.zeros_like(grads[0])
    for t, g in enumerate(grads[1:], 1):
        mean = b1 * mean + (1 - b1) * g
        square = b2 * square + (1 - b2) * (ql.T @ g @ qr) ** 2
        rotated = ql.T @ mean @ qr / (1 - b1**t)
        yield ql @ (rotated / (np.sqrt(square / (1 - b2**t)) + 1e-8)) @ qr.T
        left, right = b2 * left + (1 - b2) * g @ g.T, b2 * right + (1 - b2) * g.T @ g
        if t % period == 0:
            rows = np.argsort(np.diag(ql.T @ left @ ql))[::-1]
            columns = np.argsort(np.diag(qr.T @ right @ qr))[::-1]
            ql, qr = np.linalg.qr(left @ ql[:, rows])[0], np.linalg.qr(right @ qr[:, columns])[0]
            square = square[np.ix_(rows, columns)]


def directions(tx, grads):
    def step(state, g):
        return tx.update(g, state)[::-1]

    first = jax.tree.map(lambda g: g[0], grads)
    return jax.jit(lambda grads: jax.lax.scan(step, tx.init(first), grads)[1])(grads)


def test_soap_follows_the_paper_on_kernels_and_adam_on_vectors(x64):
    rng = np.random.default_rng(0)
    grads = {"kernel": rng.normal(size=(11, 2, 2, 3)), "bias": rng.normal(size=(11, 3))}
    steps = directions(soap.soap(0.8, 0.9, period=3), grads)
    expected = list(soap_by_the_paper(grads["kernel"].reshape(11, 4, 3), 0.8, 0.9, period=3))
    np.testing.assert_allclose(steps["kernel"].reshape(11, 4, 3), expected, atol=1e-9)
    adam = directions(optax.scale_by_adam(0.8, 0.9), grads["bias"])
    np.testing.assert_allclose(steps["bias"], adam, atol=1e-12)


def test_soap_is_adam_on_the_singular_values_if_the_singular_vectors_stay(x64):
    rng = np.random.default_rng(0)
    u, v = np.linalg.qr(rng.normal(size=(2, 3, 3)))[0]
    values = rng.normal(size=(9, 3))
    steps = directions(soap.scale_by_soap(0.8, 0.9, period=2), u * values[:, None] @ v)
    adam = np.asarray(directions(optax.scale_by_adam(0.8, 0.9), values[1:]))
    np.testing.assert_allclose(steps[1:], u * adam[:, None] @ v, atol=1e-5)


def test_the_search_finds_the_bottom_of_a_bowl_beside_divergence():
    def loss(s):
        bowl = abs(math.log(s["learning_rate"] / 0.002)) + abs(s["b2"] - 0.95)
        return bowl if s["learning_rate"] < 0.02 else math.inf

    best = tuning.search(loss, {"learning_rate": 0.016, "b2": 0.999}, ["learning_rate", "b2"])
    assert best == {"learning_rate": 0.002, "b2": 0.95}


@settings(deadline=None, derandomize=True)
@given(st.floats(0.1, 2), st.lists(st.floats(8, 900), min_size=1, max_size=3))
def test_the_ladder_recovers_the_steps_of_a_power_law(power, needed):
    ladder = {}
    targets = [steps**-power for steps in needed]
    losses.climb(lambda steps: ladder.setdefault(steps, steps**-power), 600, targets)
    assert [losses.steps_to(target, ladder) for target in targets] == pytest.approx(needed)
    assert min(ladder) >= min(*needed, 600) // 2 - 1


def test_the_ladder_neither_extrapolates_nor_trusts_a_lucky_short_run():
    ladder = {25: 2.0, 50: math.inf, 100: 3.0, 200: 1.0}
    assert losses.steps_to(0.5, ladder) == math.inf
    assert 100 < losses.steps_to(2.5, ladder) < 200
    assert losses.steps_to(4.0, ladder) == 100
    assert losses.steps_to(4.0, {100: 3.0, 200: 1.0}) == 100


def test_the_report_charges_kfac_for_its_dear_first_steps(tmp_path):
    def entry(*runs):
        rows = [{"steps": n, "seed": i, "loss": x} for n, xs in runs for i, x in enumerate(xs)]
        return {"trials": rows, "chosen": {}, "steps": 100, "searched": len(rows) > 1}

    peers = {"adamw": [4, None, 3], "muon": [0.9, 1, 1.2], "soap": [9]}
    records.update(tmp_path / "peers.json", "unet", {n: entry((100, x)) for n, x in peers.items()})
    kfac = entry((100, [2, 2, 2]), (25, [8, 8, 8]))
    records.update(tmp_path / "kfac.json", "unet", {"kfac": kfac})
    times = {name: {"steps": [0, 10], "seconds": [0, 0.3]} for name in (*peers, "floor")}
    times["kfac"] = {"steps": [0, 50, 100], "seconds": [0, 2, 3], "environment": "a CPU"}
    records.update(tmp_path / "clock.json", "unet", times)
    text = "\n".join(report.tables(tmp_path).values())
    assert "| unet (held out) | 4.000 | **1.000** | 9.000† (1 of 3 seeds) | 2.000 | 30.0% |" in text
    assert "| unet (held out) | 1.50× (50) | < 1.00× (over 100) | ≥ 3.00× (25) |" in text
    assert "| unet (held out) | 30.00 | 30.00 | 30.00 | 30.00 | 30.00 | 1.00× |" in text


def test_the_manual_shows_the_saved_results():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text("utf-8")
    assert report.fill(page, report.tables(race.HERE / "results")) == page


@pytest.fixture(scope="module")
def line():
    """Linear regression, under the name of a real task."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(96, 3)).astype(np.float32)
    y = x @ rng.normal(size=(3, 2)).astype(np.float32)

    def loss_fn(params, x, y):
        return jaxcurv.losses.squared_error(x @ params["w"], y).mean()

    data = (x[:64], y[:64]), (x[None, 64:], y[None, 64:])
    return tasks.Task("mlp", lambda key: {"w": jnp.full((3, 2), 0.5)}, loss_fn, *data, 16, 60)


def test_a_tiny_race_fills_its_row_and_repeats_no_run(line, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tasks, "load", lambda name, folder: line)
    monkeypatch.setitem(tuning.AXES, "head", ("adam",))
    options = ["--results", str(tmp_path), "--tasks", "mlp"]
    race.main(["tune", "--rate-only", "--only", "adamw", *options])
    assert not trials.read(tmp_path, "mlp", "adamw")["searched"]
    race.main(["tune", *options])
    race.main(["losses", *options])
    capsys.readouterr()
    race.main(["tune", "--rate-only", *options])
    race.main(["losses", *options])
    assert capsys.readouterr().out == ""
    race.main(["clock", *options])
    race.main(["report", *options[:2]])
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("| mlp")]
    assert len(rows) == 4
    assert not any(mark in row for row in rows for mark in (report.MISSING, "seeds", "†"))
    results, start = report.Results("mlp", tmp_path), line.evaluate(line.init(None))
    assert all(results.loss(name) < start / 2 for name in results.entries)
    assert results.clock["kfac"]["steps"][-1] == line.steps
    assert results.clock["soap"]["steps"][-1] == clock.TURNS * clock.STEPS_IN_A_TURN
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_changed_kfac_drops_its_runs(line, tmp_path, monkeypatch):
    first = trials.Trials(line, "kfac", tmp_path).median(1)
    monkeypatch.setattr(optimizers, "prepare", lambda *_: (lambda schedule: optax.sgd(0.0), {}))
    second = trials.Trials(line, "kfac", tmp_path).median(1)
    assert first < second == pytest.approx(float(line.evaluate(line.init(None))), rel=1e-5)
    assert len(json.loads((tmp_path / "kfac.json").read_text())["mlp"]["kfac"]["trials"]) == 1
