"""A run whose inputs name their labels, and a model whose answers are known."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import dfl_dist

SMALL = {"algorithm": "dfedavg", "clients": 2, "topology": "ring", "rounds": 1, "local_steps": 2}
SMALL |= {"partition": "iid", "precision": "fp64", "out": "run"}


def train(model, labels=(0, 1, 2), x=None, **keys):
    y = np.array(list(labels) * 4)
    x = np.eye(len(labels))[np.arange(len(y)) % len(labels)] if x is None else x
    return dfl_dist.train(dfl_dist.Config(**SMALL | keys), model=model, dataset=((x, y), (x, y)))


def answering(outputs, answers):
    """A model that gives the i-th of `answers` for the i-th distinct input."""
    model = nn.Linear(len(answers), outputs, bias=False)
    model.weight.data = 9 * functional.one_hot(torch.tensor(answers), outputs).T.float()
    return model
