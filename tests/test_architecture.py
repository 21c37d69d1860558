import ast
import graphlib
import inspect
import pathlib
import subprocess
import sys

import pytest

import jaxcurv

PACKAGE = pathlib.Path(jaxcurv.__file__).parent
# A module imports only from those before it.
ORDER = """
_core _tracing _matrices gru batch_norm _layers losses _estimation _operators optim
spectrum _analysis plot _released __init__
"""


def imports():
    """Each module's dotted name, without the package's, with the names that it imports."""
    for path in PACKAGE.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
        yield ".".join(path.relative_to(PACKAGE).with_suffix("").parts), names


def test_imports_point_one_way():
    rank = {name: i for i, name in enumerate(ORDER.split())}
    upward = [
        (module, name)
        for module, names in imports()
        for name in names
        if name.startswith("jaxcurv.") and rank[name.split(".")[1]] > rank[module.split(".")[0]]
    ]
    assert upward == []


def test_no_modules_import_each_other():
    graph = {module.removesuffix(".__init__"): names for module, names in imports()}

    def module_of(name):
        name = name.removeprefix("jaxcurv.")
        return name if name in graph else name.rpartition(".")[0]

    edges = {
        module: {module_of(name) for name in names if name.startswith("jaxcurv.")} - {module}
        for module, names in graph.items()
    }
    assert len(list(graphlib.TopologicalSorter(edges).static_order())) >= len(graph)


def test_the_top_of_the_package_stays_small():
    assert len([path for path in PACKAGE.iterdir() if path.name != "__pycache__"]) <= 16


def test_no_private_module_of_another_library_is_imported():
    assert [
        name
        for _, names in imports()
        for name in names
        if "._" in name and not name.startswith("jaxcurv.")
    ] == []


@pytest.mark.slow
def test_importing_the_package_needs_no_optional_dependency():
    optional = "matplotlib", "tqdm", "matfree", "flax", "equinox", "haiku", "sklearn"
    program = f"import sys; sys.modules.update(dict.fromkeys({optional})); import jaxcurv"
    subprocess.run([sys.executable, "-c", program], cwd=PACKAGE.parent, check=True)


def signatures(name, thing):
    """One line for each public function, method and field under `thing`."""
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from signatures(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing) and hasattr(thing, "_fields"):
        yield f"{name}: {', '.join(thing._fields)}"
    elif inspect.isclass(thing):
        for member, method in inspect.getmembers(thing, inspect.isfunction):
            built_by_users = member == "__init__" and thing is jaxcurv.Dataset
            if built_by_users or not member.startswith(
                ("_", "multiply", "prepare", "inverse", "tree_")
            ):
                yield from signatures(f"{name}.{member}", method)
    else:
        signature = inspect.signature(thing)
        bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"


def test_public_signatures_are_those_that_were_released():
    """Programs depend on each line of this file. Add lines and keyword arguments; change none."""
    released = pathlib.Path(__file__).parent / "data" / "signatures.txt"
    assert list(signatures("jaxcurv", jaxcurv)) == released.read_text("utf-8").splitlines()
