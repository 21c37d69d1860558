"""Each class is where the pickles of each release look for it, and has its source."""

import inspect
import pickle

import pytest

import jaxcurv

# Where a release said that it stood. Remove none.
HOMES = {
    "Curvature": "optim.curvature",
    "Eigenfactors": "factors _matrices.factors",
    "Estimate": "estimator _estimation.estimator",
    "Factors": "factors _matrices.factors",
    "Feedback": "optim.steps optim.feedback",
    "KfacState": "optim.kfac optim.assembly",
    "Layout": "layout _matrices.layout",
    "LowRank": "low_rank _analysis.low_rank",
    "NaturalGradientState": "optim.natural_gradient",
    "Place": "layout _matrices.layout",
    "Posterior": "_analysis.posterior",
    "Prediction": "_analysis.posterior",
    "Region": "regions _matrices.regions",
    "ScaleByKfacState": "optim.kfac optim.assembly",
    "Solution": "spectrum",
    "Space": "matrix _matrices.base",
    "Table": "tables _matrices.display",
    "TopExamples": "_analysis.influence",
}


@pytest.mark.parametrize("name", HOMES)
def test_a_pickle_finds_the_class_where_it_stood(name):
    found = {pickle.loads(f"cjaxcurv.{x}\n{name}\n.".encode()) for x in HOMES[name].split()}
    assert [kind.__name__ for kind in found] == [name]


def test_every_exported_class_has_its_source():
    exported = [getattr(home, x) for home in (jaxcurv, jaxcurv.spectrum) for x in home.__all__]
    for kind in filter(inspect.isclass, exported):
        assert f"class {kind.__name__}" in inspect.getsource(kind)
