"""Public functions, the classes that they return and those that pickles name stay importable."""

import importlib
import pathlib
import subprocess
import sys

import pytest

import jaxcurv

# Where release 0.1 (5da47bb) defined each. Remove none.
HOMES = {
    "batch_norm": "Stats apply init",
    "dataset": "Dataset",
    "describe": "describe",
    "ekfac": "ekfac",
    "estimator": "Estimate fisher_estimator",
    "factors": "Eigenfactors Factors",
    "gru": "apply backward cell from_torch init to_torch",
    "gru.layers": "apply backward cell",
    "gru.params": "from_torch init to_torch",
    "layout": "Block Layout",
    "losses": """convex gaussian_negative_log_likelihood identity_loss l2_loss squared_error
        sigmoid_binary_cross_entropy softmax_cross_entropy
        softmax_cross_entropy_with_integer_labels""",
    "matrix": "Space",
    "operators": "Operator fisher ggn hessian",
    "optim.accumulate": "accumulate_gradients",
    "optim.curvature": "Curvature",
    "optim.kfac": "KfacState ScaleByKfacState kfac scale_by_kfac",
    "optim.steps": "Feedback",
    "plot": "factors matrices spectrum",
    "precise_bn": "update_bn_stats",
    "products": "Lop Rop gradients",
    "regions": "Region",
    "spectrum": "Density Eigenpairs Mean Solution density diagonal eigenpairs solve trace",
    "tables": "Table",
}
NAMES = [(f"jaxcurv.{module}", name) for module, names in HOMES.items() for name in names.split()]
# The functions `describe` and `ekfac` hide the modules of the same names.
HIDDEN = "jaxcurv.describe", "jaxcurv.ekfac"


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_name_is_imported_from_where_it_stood(module, name):
    namespace = {}
    exec(f"from {module} import {name}", namespace)
    assert callable(namespace[name])
    if name in jaxcurv.__all__ and module != "jaxcurv.plot":
        assert namespace[name] is getattr(jaxcurv, name)
    if module.startswith("jaxcurv.gru."):
        assert namespace[name] is getattr(importlib.import_module("jaxcurv.gru"), name)


def test_names_are_attributes_after_importing_the_package_alone():
    """In a new process, since importing a module makes it an attribute of its package."""
    paths = [module if module in HIDDEN else f"{module}.{name}" for module, name in NAMES]
    lines = ["import jaxcurv", *(f"assert callable({path}), {path!r}" for path in paths)]
    for (module, name), path in zip(NAMES, paths, strict=True):
        lines.append(f"from {module} import {name} as x; assert x is {path}, {path!r}")
    root = pathlib.Path(jaxcurv.__file__).parents[1]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=root, check=True)
