"""Times curvature products and factor building beside curvlinops.

    pip install torch==2.13.0 scipy einops einconv mpmath jaxtyping tqdm
    pip install --no-deps curvlinops-for-pytorch backpack-for-pytorch linear_operator unfoldNd
    python benchmarks/operators.py

Both libraries get the same float32 weights and batch, each in its native layout, and their products
must agree. They run in alternating rounds. A time is the median call's after the first, which is
given apart since it compiles. Every Hessian and Gauss-Newton product includes its forward pass.
"""

import argparse
import importlib.metadata
import statistics
import time

import curvlinops
import jax
import numpy as np
import torch

import jaxcurv

# A filter is (height, width, inputs, outputs), with stride 2 after the first; ReLUs come between.
NETWORKS = {
    "MLP": ((256, 784), [(784, 512), (512, 256), (256, 10)]),
    "CNN": ((128, 28, 28, 1), [(3, 3, 1, 16), (3, 3, 16, 32), (3, 3, 32, 64), (64, 10)]),
}


def loss_fn(params, x, y):
    for i, (w, b) in enumerate(params):
        x = jax.nn.relu(x) if i else x
        if w.ndim == 4:
            stride, layout = [2 if i else 1] * 2, ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, w, stride, [(1, 1)] * 2, None, None, layout) + b
        else:
            x = (x.mean((1, 2)) if x.ndim == 4 else x) @ w + b
    return jaxcurv.losses.softmax_cross_entropy_with_integer_labels(x, y).mean()


def to_torch(params):
    order = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}
    return [
        torch.tensor(np.transpose(x, order[x.ndim]).copy()) for x in jax.device_get(sum(params, ()))
    ]


def torch_model(params):
    layers = []
    for i, (w, _) in enumerate(params):
        layers += [torch.nn.ReLU()] if i else []
        if w.ndim == 4:
            layers.append(torch.nn.Conv2d(*w.shape[2:], w.shape[:2], 2 if i else 1, 1))
            continue
        if i and params[i - 1][0].ndim == 4:
            layers += [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
        layers.append(torch.nn.Linear(*w.shape))
    model = torch.nn.Sequential(*layers)
    for parameter, value in zip(model.parameters(), to_torch(params), strict=True):
        parameter.data = value
    return model


def contenders(batch_shape, shapes):
    """Each task's name, with jaxcurv's function and curvlinops's."""
    rng = np.random.default_rng(0)

    def draw(shape):
        return rng.standard_normal(shape, "float32") * float(2 / np.prod(shape[:-1])) ** 0.5

    params, v = ([(draw(shape), 0.1 * draw(shape[-1:])) for shape in shapes] for _ in range(2))
    x, y = rng.standard_normal(batch_shape, "float32"), rng.integers(10, size=batch_shape[0])
    model, loss, torch_v = torch_model(params), torch.nn.CrossEntropyLoss(), to_torch(v)
    batch = torch.tensor(np.moveaxis(x, -1, 1).copy()), torch.tensor(y)
    args, v, key = jax.device_put((params, x, y)), jax.device_put(v), jax.random.key(0)

    def peer(kind, **options):
        problem = model, loss, list(model.parameters()), [batch]
        return kind(*problem, check_deterministic=False, num_data=len(x), **options)

    def peer_factors(kind):
        options = {"separate_weight_and_bias": False, "num_per_example_loss_terms": 1}
        op = peer(curvlinops.KFACLinearOperator, fisher_type=kind, **options)
        op.compute_kronecker_factors()
        return op

    def factors(mode):
        estimate = jaxcurv.fisher_estimator(loss_fn, mode, rows="all")
        build = jax.jit(lambda args, key: estimate(*args, key=key).factors)
        return lambda: build(args, key)

    def products(op, peer_op):
        product = jax.jit(lambda op, v: op @ v)
        return lambda: product(op, v), lambda: peer_op @ torch_v

    gradient = jax.jit(jax.grad(loss_fn))
    return {
        "gradient": (
            lambda: gradient(*args),
            lambda: torch.autograd.grad(loss(model(batch[0]), batch[1]), model.parameters()),
        ),
        "Hessian product": products(
            jaxcurv.hessian(loss_fn, *args), peer(curvlinops.HessianLinearOperator)
        ),
        "Gauss-Newton product": products(
            jaxcurv.ggn(loss_fn, *args), peer(curvlinops.GGNLinearOperator)
        ),
        "K-FAC product": products(factors("exact")(), peer_factors("type-2")),
        "factors, sampled": (factors("gradients"), lambda: peer_factors("mc")),
        "factors, exact": (factors("exact"), lambda: peer_factors("type-2")),
    }


def timed(f):
    start = time.perf_counter()
    jax.block_until_ready(f())
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    peer_version = importlib.metadata.version("curvlinops-for-pytorch")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, curvlinops {peer_version}")
    print(f"{'':26}{'first, s':>9}{'ms':>8}{'peer, ms':>10}{'speed-up':>10}{'gradients':>11}")
    ratios = []
    for network, shapes in NETWORKS.items():
        tasks = contenders(*shapes)
        first = {name: [timed(f) for f in pair] for name, pair in tasks.items()}
        times = {name: ([], []) for name in tasks}
        for _ in range(rounds):
            for name, pair in tasks.items():
                for f, record in zip(pair, times[name], strict=True):
                    # The other library's idle threads spin for a while.
                    time.sleep(0.03)
                    record += [timed(f) for _ in range(3 if "factors" in name else 7)]
        for name, (own, peer) in tasks.items():
            if "factors" not in name:
                a, b = (torch.cat([x.ravel() for x in xs]) for xs in (to_torch(own()), peer()))
                # Rounding may put a ReLU on the other side of its kink, which is worth 0.4%.
                assert (a - b).norm() < 1e-2 * b.norm(), f"{network}: {name} differs"
            ms, peer_ms, gradient_ms = (
                1e3 * statistics.median(x) for x in (*times[name], times["gradient"][0])
            )
            ratios += [peer_ms / ms] if name != "gradient" else []
            figures = f"{first[name][0]:9.2f}{ms:8.1f}{peer_ms:10.1f}{peer_ms / ms:10.2f}"
            print(f"{network} {name:22}{figures}{ms / gradient_ms:11.2f}")
    print(f"Geometric mean speed-up, gradients apart: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
