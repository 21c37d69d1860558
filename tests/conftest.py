import os
import pathlib

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# The suite compiles thousands of tiny programs and runs each once.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For notebooks and other child processes.
FLAGS = [os.getenv("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    # This older code generator halves the time; later releases do not have it.
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join(FLAGS).strip()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def reference():
    """Opens one of the files of other libraries' results in tests/data."""
    return lambda name: dict(np.load(pathlib.Path(__file__).parent / "data" / f"{name}.npz"))
