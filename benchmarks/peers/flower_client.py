"""One of Flower's clients, unencrypted, copying no more than Flower makes it."""

import sys
from typing import Any

import torch
from flwr.client import NumPyClient, start_client

from benchmarks.peers.local_steps import LocalSteps


class Client(NumPyClient):
    def __init__(self, local: LocalSteps) -> None:
        self.local = local
        self.weights = [parameter.detach() for parameter in local.model.parameters()]

    def get_parameters(self, config: dict[str, Any]) -> list[Any]:
        return [tensor.numpy() for tensor in self.weights]

    def fit(self, parameters: list[Any], config: dict[str, Any]) -> tuple[list[Any], int, dict[str, Any]]:
        for tensor, array in zip(self.weights, parameters, strict=True):
            tensor.copy_(torch.from_numpy(array))
        loss = self.local.train()
        return self.get_parameters(config), self.local.steps, {"loss": loss}


if __name__ == "__main__":
    address, rank, workload = sys.argv[1:]
    client = Client(LocalSteps(int(rank), workload))
    start_client(server_address=address, client=client.to_client(), insecure=True)
