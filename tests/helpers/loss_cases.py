"""A small federation, and the plain PyTorch loop that trains any model on it with any loss and optimizer."""

import zlib

import numpy as np
import torch
from comparison import arrays, distance, seeded
from torch import nn

import dfl_dist

SIZES = (9, 14, 5, 11)
DATA = arrays(lambda rng, count: rng.normal(size=(count, 5)), SIZES)
KEYS = {"algorithm": "dfedavg", "topology": "full", "rounds": 2, "local_epochs": 1, "lr_decay": 1.0}


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, outputs))


def sgd(weights):
    return torch.optim.SGD(weights, 0.1, weight_decay=0.01)


def plain_loop(build, loss, data=DATA, optimizer=sgd, keeps_state=False):
    """A module and an optimizer for each client, and the plain mean after each round."""
    models = [seeded(build).double() for _ in SIZES]
    optimizers = [optimizer(model.parameters()) for model in models]
    x, y = torch.from_numpy(data["x_train"]), torch.from_numpy(data["y_train"])
    for round in (1, 2):
        for client, model in enumerate(models):
            steps = optimizers[client] if keeps_state else optimizer(model.parameters())
            own = np.flatnonzero(data["client_train"] == client)
            order = np.random.default_rng([5, zlib.crc32(b"batches"), client, round]).permutation(len(own))
            for batch in torch.from_numpy(own[order]).split(4):
                steps.zero_grad()
                if (value := loss(model(x[batch]), y[batch]).mean()).requires_grad:
                    value.backward()
                steps.step()
        with torch.no_grad():
            for weights in zip(*(model.parameters() for model in models), strict=True):
                mean = torch.stack(weights).mean(0)
                for weight in weights:
                    weight.copy_(mean)
    return models[0]


def gap(outcome, model):
    return distance(dfl_dist.load_weights(outcome.out), model.state_dict())
