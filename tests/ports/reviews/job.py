"""A project of several modules, with a configuration, data files and a batch of its own type."""

import json
from pathlib import Path

import torch
from net import Bag
from net.data import collate_fn, read_reviews

CONFIG = json.loads((Path(__file__).parent / "config.json").read_text())
collate = collate_fn


def make_model(width=CONFIG["width"]):
    return Bag(width)


def make_data(path="data/reviews.csv"):
    return read_reviews(path)


def compute_loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch.words, batch.offsets), batch.labels)


def make_optimizer(model, lr=0.05):
    return torch.optim.Adam(model.parameters(), lr)


def evaluate(model, device, path):
    batch = collate(read_reviews(path))
    guesses = model(batch.words.to(device), batch.offsets.to(device)).argmax(1).cpu()
    return {"accuracy": (guesses == batch.labels).numpy().mean()}
