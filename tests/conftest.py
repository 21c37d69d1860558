import collections
import functools
import gc
import math
import os
import pathlib

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)

# The suite compiles thousands of tiny programs and runs each once. With XLA_DEFAULTS=1 it compiles
# them as a user's are compiled.
if not os.getenv("XLA_DEFAULTS"):
    # The environment carries these to notebooks and other child processes.
    for name, value in {"disable_most_optimizations": 1, "traceback_in_locations_limit": 0}.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)
    FLAGS = [os.getenv("XLA_FLAGS", ""), "--xla_cpu_parallel_codegen_split_count=1"]
    if jax.__version_info__ < (0, 11):
        # This older code generator halves the time; later releases do not have it.
        FLAGS.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(FLAGS).strip()

# Several workers share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
ON_CPU = jax.default_backend() == "cpu"
if not ON_CPU:
    # The tests' own answers need it. `benchmarks.device` checks the device's default.
    jax.config.update("jax_default_matmul_precision", "highest")

# JAX's caches hold millions of objects, which the collector would otherwise visit again and again.
gc.set_threshold(100_000, 20, 100)


def call_with_room(f):
    return f()


# CPython maps a new 16 kB of stack whenever a call overflows the last, and unmaps it on return,
# which tracing does all the time. A frame of just over 1 MB gets 2, and leaves the rest to others.
call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=2**17)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        item.runtest = functools.partial(call_with_room, item.runtest)
        if not ON_CPU and (item.get_closest_marker("cpu") or "round_products" in item.fixturenames):
            item.add_marker(pytest.mark.skip("The default backend is not the CPU."))
        if mark := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker("slow")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def reference():
    """Opens one of the files of other libraries' results in tests/data."""
    return lambda name: dict(np.load(pathlib.Path(__file__).parent / "data" / f"{name}.npz"))


@pytest.fixture
def round_products(monkeypatch):
    """Imitates an accelerator: matrix products that ask for no precision round their operands."""
    mlir = pytest.importorskip("jax._src.interpreters.mlir")
    hlo = pytest.importorskip("jax._src.lib.mlir.dialects").hlo
    try:
        rules = mlir._platform_specific_lowerings["cpu"]
        entry = rules[jax.lax.dot_general_p]
    except (AttributeError, KeyError):
        pytest.skip("This JAX keeps its lowering rules elsewhere.")

    def start(mantissa):
        def lower(ctx, a, b, **params):
            (x, y), ((summed, _), (batch, _)) = ctx.avals_in, params["dimension_numbers"]
            k, stack = (math.prod(x.shape[i] for i in axes) for axes in (summed, batch))
            matrices = 1 < k < min(x.size, y.size) / stack
            if params["precision"] is None and x.dtype == "float32" and matrices:
                bits = mlir.i32_attr(8), mlir.i32_attr(mantissa)
                a, b = hlo.reduce_precision(a, *bits), hlo.reduce_precision(b, *bits)
            return entry.rule(ctx, a, b, **params)

        monkeypatch.setitem(rules, jax.lax.dot_general_p, entry)  # To be restored.
        mlir.register_lowering(jax.lax.dot_general_p, lower, platform="cpu")
        jax.clear_caches()

    yield start
    jax.clear_caches()
