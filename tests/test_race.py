import gzip

import jax
import numpy as np
import pytest

from benchmarks.race import tasks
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
    assert (task.name, task.held_out) == (name, name in tasks.HELD_OUT)


def test_decay_rises_to_one_and_ends_near_zero():
    assert [tasks.decay(100)(step) for step in (0, 5, 99)] == pytest.approx([1 / 6, 1, 1 / 95])
