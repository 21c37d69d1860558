"""The problems as laplace-torch and kronfluence take them. This file needs no JAX."""

import itertools
import logging
import tempfile

import numpy as np
import torch
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.arguments import FactorArguments, ScoreArguments
from kronfluence.task import Task
from kronfluence.utils.dataset import DataLoaderKwargs
from laplace import Laplace


def model(layers):
    modules, was_filter = [], False
    for i, layer in enumerate(layers):
        w, bias = layer["w"], "b" in layer
        modules += [torch.nn.ReLU()] if i else []
        if w.ndim == 4:
            module = torch.nn.Conv2d(*w.shape[2:], w.shape[:2], 2 if i else 1, 1, bias=bias)
        else:
            modules += [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()] if was_filter else []
            module = torch.nn.Linear(*w.shape, bias=bias)
        was_filter = w.ndim == 4
        module.weight.data = torch.tensor((w.transpose(3, 2, 0, 1) if was_filter else w.T).copy())
        if bias:
            module.bias.data = torch.tensor(layer["b"])
        modules.append(module)
    return torch.nn.Sequential(*modules).eval()


class Examples(torch.utils.data.Dataset):
    """Gives a batch as one slice, so that the peers spend no time on collating."""

    def __init__(self, x, y):
        self.x, self.y = torch.from_numpy(np.moveaxis(x, -1, 1)), torch.from_numpy(y)

    def __len__(self):
        return len(self.y)

    def __getitems__(self, indices):
        return self.x[indices].contiguous(), self.y[indices]


def _as_it_is(batch):
    return batch


def laplace(layers, data, batch_size, structure, subset="all"):
    """A fitted posterior, on laplace-torch's default back end."""
    posterior = Laplace(model(layers), "classification", subset, structure)
    posterior.fit(torch.utils.data.DataLoader(Examples(*data), batch_size, collate_fn=_as_it_is))
    return posterior


class Classification(Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits, labels = model(batch[0]), batch[1]
        if sample:
            labels = torch.multinomial(logits.detach().softmax(-1), 1).flatten()
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    def compute_measurement(self, batch, model):
        return self.compute_train_loss(batch, model)


class Influence:
    """kronfluence, with the empirical Fisher, which makes its results repeatable."""

    def __init__(self, layers, data, batch_size, strategy="ekfac"):
        self.folder, task = tempfile.TemporaryDirectory(), Classification()
        self.analyzer = Analyzer(
            "run",
            prepare_model(model(layers), task),
            task,
            cpu=True,
            log_level=logging.ERROR,
            disable_tqdm=True,
            output_dir=self.folder.name,
        )
        self.analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=_as_it_is))
        self.train, self.batch_size, self.strategy = Examples(*data), batch_size, strategy
        self.dtype, self.names = self.train.x.dtype, map(str, itertools.count())

    def _dtypes(self, *names):
        return {f"{name}_dtype": self.dtype for name in names}

    def fit(self):
        dtypes = self._dtypes(
            "activation_covariance", "gradient_covariance", "per_sample_gradient", "lambda"
        )
        options = FactorArguments(self.strategy, use_empirical_fisher=True, **dtypes)
        self.factors = next(self.names)
        self.analyzer.fit_all_factors(
            self.factors, self.train, per_device_batch_size=self.batch_size, factor_args=options
        )

    def _scoring(self, damping):
        dtypes = self._dtypes("per_sample_gradient", "precondition", "score")
        return {
            "scores_name": next(self.names),
            "factors_name": self.factors,
            "train_dataset": self.train,
            "per_device_train_batch_size": self.batch_size,
            "score_args": ScoreArguments(damping_factor=damping, **dtypes),
        }

    def scores(self, queries, damping):
        options = self._scoring(damping)
        self.analyzer.compute_pairwise_scores(
            query_dataset=Examples(*queries), per_device_query_batch_size=len(queries[0]), **options
        )
        return self.analyzer.load_pairwise_scores(options["scores_name"])["all_modules"].numpy()

    def self_scores(self, damping):
        options = self._scoring(damping)
        self.analyzer.compute_self_scores(**options)
        return self.analyzer.load_self_scores(options["scores_name"])["all_modules"].numpy()
